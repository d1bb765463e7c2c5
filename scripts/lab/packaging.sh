# The standard tools for wheels, and a JSON Schema validator that reads YAML.
venv pip 'wheel>=0.45' 'check-jsonschema>=0.33'
