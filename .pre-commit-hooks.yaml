- id: zero3-shim-validate
  name: validate DeepSpeed configs
  description: Checks DeepSpeed JSON and accelerate YAML configs.
  entry: zero3-shim validate
  language: system  # the project's own environment, whose DeepSpeed is the one to check against
  files: (?i)(deepspeed|accelerate|(^|[/_.-])(ds|zero[_-]?(stage[_-]?)?[0-3]))([/_.-].*)?\.(json|ya?ml)$
  exclude: ^\.github/|(^|/)(docker-)?compose[^/]*\.ya?ml$
  require_serial: true
