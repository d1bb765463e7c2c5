# cargo-deny, for the licences and sources of the dependencies.
conda 'cargo-deny=0.19'
