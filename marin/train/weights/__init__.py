"""A model's weights apart from any run: reading them in any layout, and writing them as safetensors."""
