"""Pretrained image and text models, which turn photographs and free text into features."""
