"""Tables, plots and the HTML page. No torch."""
