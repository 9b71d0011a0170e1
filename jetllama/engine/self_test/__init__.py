"""Before an accelerator serves, compares each kernel that the model needs with its plain form."""
