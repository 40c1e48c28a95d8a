"""Between text and token ids: the tokenizer, chat templates and the detokenizer."""
