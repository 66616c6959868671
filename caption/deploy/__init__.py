"""Models for use elsewhere: as ONNX graphs with a script that runs them, or with a card for the model hub."""
