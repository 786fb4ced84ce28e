- id: zero3-shim-validate
  name: validate DeepSpeed configs
  description: Checks DeepSpeed JSON and accelerate YAML configs.
  entry: zero3-shim validate
  language: python
  files: (?i)(deepspeed|accelerate|(^|[/_.-])(ds|zero[_-]?(stage[_-]?)?[0-3]))([/_.-].*)?\.(json|ya?ml)$
  exclude: ^\.github/|(^|/)(docker-)?compose[^/]*\.ya?ml$
  require_serial: true
