"""`waypost demo`: a refund agent, a bank in its own process, and a kill at the worst moment."""
