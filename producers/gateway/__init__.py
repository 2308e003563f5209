"""A streaming reverse proxy over the same adapters as the tap. It needs runfold[server]."""
