"""Users' own files, frames and arrays, as a dataset or as the inputs of a saved model."""
