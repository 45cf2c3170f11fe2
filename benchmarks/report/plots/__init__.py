"""All drawing. Importing matplotlib takes a second, so import these modules only when something is to be drawn."""
