"""Caption files, images, vocabulary, the feature cache, batches and generated scenes."""
