"""What `runfold demo` plays. Importing its modules loads all three SDKs."""
