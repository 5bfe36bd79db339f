"""The engine interface and the protocol between ranks. This package imports no TensorFlow."""
