"""Accessors and version facts for DeepSpeed, torch and the Hugging Face libraries. Their private names stay here."""
