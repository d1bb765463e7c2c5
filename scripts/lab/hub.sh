# The Hugging Face hub's own client, with its `hf` command.
venv huggingface_hub
