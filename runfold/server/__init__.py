"""What `runfold serve` serves: the gateway, webhooks and the HTTP API. It needs runfold[server]."""
