"""Seeded chats in which every place that can hold text has a word that no other place has."""

import json
import random
from typing import NamedTuple

ODD_TEXT_KEYS = ["text", "Body", "system_prompt", "rawContent", "refusal", "attachments", "answer"]
ODD_CALL_KEYS = ["function_calls", "toolCalls", "actions", "tool_responses", "invocations"]
ODD_REASONING_KEYS = ["thought", "reasoning_details", "analysis"]
NOTES = {"id": "m1", "country": "United Kingdom", "header": {"user-agent": "Tide 1.0"}, "toxic": 0}


class Word(NamedTuple):
    text: str
    turn: int | None
    """The index of its message in `clean`. None for the tools and the documents."""
    is_reasoning: bool = False


class Planted(random.Random):
    """`clean` is a chat as templates expect it, and `messages` is the same as people write it."""

    def __init__(self, seed):
        super().__init__(seed)
        self.words, self.clean, self.messages = [], [], []
        self.is_only_respelled = True
        """Whether a template must write `messages` exactly as it writes `clean`."""
        self._oddness = self.choice([0, 0, 0.15])
        self.tools = [self._tool()] if self.random() < 0.4 else None
        self.documents = [self._document()] if self._is_odd() else None
        if self.random() < 0.3:
            self._say("system")
        for _ in range(self.randint(1, 2)):
            self._say("user")
            if self.tools and self.random() < 0.7:
                self._call_tools()
            self._say("assistant")

    def _word(self, is_reasoning=False, in_a_turn=True):
        turn = len(self.clean) if in_a_turn else None
        self.words.append(Word(f"zq{len(self.words)}qz", turn, is_reasoning))
        return self.words[-1].text

    def _is_odd(self):
        is_odd = self.random() < self._oddness
        self.is_only_respelled &= not is_odd
        return is_odd

    def _tool(self):
        def word():
            return self._word(in_a_turn=False)

        field = {"type": "string", "description": word()}
        if self._is_odd():
            field["enum"] = [word()]
        if self._is_odd():
            field = {"type": "object", "description": word(), "properties": {word(): field}}
        schema = {"type": "object", "properties": {word(): field}, "required": []}
        key = "input_schema" if self._is_odd() else "parameters"
        return {
            "type": "function",
            "function": {"name": word(), "description": word(), key: schema},
        }

    def _document(self):
        keys = self.choice([["text"], ["title", "text"], ["snippet"]])
        return {key: self._word(in_a_turn=False) for key in keys}

    def _say(self, role):
        clean = {"role": role, "content": self._word()}
        message = self._respelled(clean)
        if role == "assistant" and self._is_odd():
            key = self.choice(["reasoning_content", "reasoning", "thinking", *ODD_REASONING_KEYS])
            message[key] = self._word(is_reasoning=True)
        elif "content" in message and self._is_odd():
            message["content"] = self._odd_parts(clean)
        if self._is_odd():
            message[self.choice(ODD_TEXT_KEYS)] = self.choice([str, lambda w: [w]])(self._word())
        if role == "assistant" and self._is_odd():
            call = {"name": self._word(), "arguments": {"a": self._word()}}
            message[self.choice(ODD_CALL_KEYS)] = [call]
        if "content" in message and self._is_odd():
            message[self.choice(["utterance", "said", "x"])] = message.pop("content")
        self._add(clean, message | (NOTES if self.random() < 0.2 else {}))

    def _respelled(self, clean):
        role, text = clean["role"], clean["content"]
        older = {"user": "human", "assistant": "gpt"}.get(role, role)
        return self.choice(
            [
                *[dict(clean)] * 3,
                {"from": older, "value": text},
                {"Role": role.title(), "Content": text, "name": None},
                {"role": role, "content": [{"type": "text", "text": text, "image": None}]},
                {"role": role, "content": [{"type": "text", "value": text}]},
                {"role": role, "content": [text]},
            ]
        )

    def _odd_parts(self, clean):
        is_thought = clean["role"] == "assistant" and self.random() < 0.5
        word = self._word(is_thought)
        others = [
            *({"type": kind, "text": word} for kind in ("text", "input_text")),
            {"type": "text", "text": ".", "caption": word},
            {"type": "text", "said": word},
            {"type": "refusal", "refusal": word},
            {"type": "tool_result", "content": word},
        ]
        odd = {"type": "thinking", "thinking": word} if is_thought else self.choice(others)
        return [odd, {"type": "text", "text": clean["content"]}]

    def _call_tools(self):
        functions = [
            {"name": self._word(), "arguments": {self._word(): self._word()}}
            for _ in range(self.choice([1, 1, 2]))
        ]
        calls = [
            {"id": f"a1b2c3d{len(self.clean)}{number}", "type": "function", "function": function}
            for number, function in enumerate(functions)
        ]
        clean = {"role": "assistant", "content": "", "tool_calls": calls}
        self._add(clean, self._calling(clean, functions))
        for call in calls:
            name = call["function"]["name"]
            result = {"role": "tool", "content": self._word(), "tool_call_id": call["id"]}
            result["name"] = name
            text = result["content"]
            content = self.choice([text, text, [{"type": "text", "text": text}]])
            if self._is_odd():
                data = {"title": text, "text": self._word()}
                content = self.choice([data, [data]])
            self._add(result, result | {"content": content})

    def _calling(self, clean, functions):
        if len(functions) == 1 and self._is_odd():
            [function] = functions
            renamed = {"name": function["name"], "parameters": function["arguments"]}
            return self.choice(
                [
                    {"role": "assistant", "function_call": function},
                    {"from": "function_call", "value": json.dumps(function)},
                    {"role": "tool_call", "content": json.dumps(function)},
                    clean | {"tool_calls": [clean["tool_calls"][0] | {"function": renamed}]},
                ]
            )
        spell = self.choice([dict, json.dumps])
        calls = [
            call | {"function": function | {"arguments": spell(function["arguments"])}}
            for call, function in zip(clean["tool_calls"], functions, strict=True)
        ]
        return clean | {"tool_calls": calls}

    def _add(self, clean, message):
        self.clean.append(clean)
        self.messages.append(message)
