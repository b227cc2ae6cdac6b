"""The Lightning side: data module, module, metric and callbacks."""
