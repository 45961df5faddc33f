"""What serving needs around the engines: prompts, chat templates, a prefix cache, a streamer."""
