"""What training and analysis both need of a classifier: its examples, labels and metrics."""
