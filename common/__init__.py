"""What every command needs: options, files, loading, messages, hardware and fast inference."""
