"""Migration of saved optimizer states to a later release or a changed optimizer."""
