"""Text and the hub for Muster's programs, on Hugging Face's own libraries."""
