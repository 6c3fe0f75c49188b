"""The Converse API of Amazon Bedrock, which has its own request and response formats."""
