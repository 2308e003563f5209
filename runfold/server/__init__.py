"""What `runfold serve` serves: the console, the gateway, webhooks and the HTTP API. It needs runfold[server]."""
