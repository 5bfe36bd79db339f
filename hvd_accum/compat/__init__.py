"""All uses of private TensorFlow and Keras APIs, and the utilities that patch both libraries."""
