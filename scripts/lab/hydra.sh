# Hydra, which has to read back the hyperparameters that are rendered for it.
venv 'hydra-core==1.3.*'
