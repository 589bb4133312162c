"""What a pull costs apart from its bytes, which bounds the rate of a pod on any network."""
