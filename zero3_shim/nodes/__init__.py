"""The supervision behind the launch scripts. Users' copies of those name `launch` and `guard`, which must stay here."""
