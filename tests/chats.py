"""Seeded requests in the shapes that OpenAI's clients send, for comparing with other renderers."""

import json
import random

WORDS = [
    "When?",
    " six o'clock ",
    "é 潮 🌊",
    "a\nb\n",
    "",
    '"q" <b> & \\',
    "<think>x</think>y",
    "7",
]
ARGUMENTS = [
    *(
        "{}",
        "",
        "null",
        "[1]",
        '{"port": "Hu',
        '{"port": "Brest", "days": 2.0, "deep": {"a": null}}',
    ),
    *('{"buoy": 123456789012345678901234567890}', '{"é": [1e3, true, "\\n"]}', '{"a": NaN}'),
]
PARAMETERS = {
    "properties": {
        "port": {"type": "string", "description": "Where."},
        "days": {"type": "integer"},
    },
    "type": "object",
    "required": ["port"],
}


class Requests(random.Random):
    text_share = 0.7
    """Of the contents. The others are lists of parts."""

    def some(self, share, **fields):
        """Each field with that chance."""
        return {name: value for name, value in fields.items() if self.random() < share}

    def shuffled(self, fields):
        return dict(self.sample(list(fields.items()), len(fields)))

    def part(self):
        text = self.choice(WORDS)
        plain = {"type": "text", "text": text} | self.some(0.1, cache_control={"type": "ephemeral"})
        odd = [text, {"type": "refusal", "refusal": text}, {"type": "thinking", "thinking": text}]
        return self.shuffled(plain) if self.random() < 0.8 else self.choice(odd)

    def content(self):
        if self.random() < self.text_share:
            return self.choice(WORDS)
        return [self.part() for _ in range(self.randrange(3))]

    def message(self, role, **fields):
        extra = self.some(0.08, name="ada", unknown=1)
        return self.shuffled({"role": role, "content": self.content()} | extra | fields)

    def call(self, number):
        function = self.shuffled({"name": "tide", "arguments": self.choice(ARGUMENTS)})
        call = {"id": f"call0000{number}", "type": "function", "function": function}
        return self.shuffled(call | self.some(0.1, index=number))

    def answer(self):
        fields = self.some(0.12, reasoning="Moon.", reasoning_content="Sun.", thinking="Wind.")
        fields |= self.some(0.08, tool_calls=self.choice([[], None]), refusal="No.", content=None)
        return self.message("assistant", **fields)

    def tool_round(self):
        calls = [self.call(number) for number in range(self.choice([1, 1, 2]))]
        fields = self.some(0.5, content=None) | self.some(0.2, reasoning="Ask.")
        results = [self.message("tool", tool_call_id=call["id"]) for call in calls]
        return [self.message("assistant", tool_calls=calls, **fields), *results]

    def tool(self):
        function = {"name": "tide"} | self.some(0.8, description="Tides.", parameters=PARAMETERS)
        function |= self.some(0.1, strict=True, extra=1)
        tool = {"function": self.shuffled(function)} | self.some(0.9, type="function")
        return self.shuffled(tool | self.some(0.05, defer_loading=True))

    def body(self):
        first = self.choice([None, None, "system", "system", "developer"])
        messages = [self.message(first)] if first else []
        if first == "system" and self.random() < 0.1:
            messages[0]["content"] = "x-anthropic-billing-header: a" + self.choice(["", "\nHi"])
        for _ in range(self.randrange(3)):
            messages += [self.message("user"), *(self.tool_round() if self.random() < 0.4 else [])]
            messages += [self.answer(), *[self.message("developer")] * (self.random() < 0.05)]
        messages += [self.message("user"), *(self.tool_round() if self.random() < 0.2 else [])]
        body = {"messages": messages}
        if self.random() < 0.1:
            messages.append(self.answer())
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        body |= self.some(0.4, tools=[self.tool() for _ in range(self.choice([0, 1, 1, 2]))])
        variables = self.some(0.5, enable_thinking=self.choice([True, False, None]), thinking=True)
        body |= self.some(
            0.1,
            add_generation_prompt=False,
            add_special_tokens=True,
            chat_template_kwargs=variables,
            reasoning_effort=self.choice(["none", "low", "high"]),
            documents=[{"title": "Tides", "text": "Twice a day."}],
            response_format={"type": "json_object"},
            truncate_prompt_tokens=self.choice([5, 40, -1]),
        )
        if "truncate_prompt_tokens" in body and "add_special_tokens" not in body:
            body |= self.some(0.5, truncation_side=self.choice(["left", "right"]))
        return json.loads(json.dumps(body))

    def chat(self):
        """The arguments of `apply_chat_template`."""
        self.text_share = self.choice([0.7, 1, 1])  # most templates refuse parts
        body = self.body()
        del self.text_share
        for message in body["messages"]:
            for call in message.get("tool_calls") or ():
                call["function"]["arguments"] = self.choice([{"port": "Brest", "n": None}, {}])
            if not message["content"] and "refusal" in message:  # transformers would lose it
                message["content"] = message.pop("refusal")
            if message["content"] is None:
                del message["content"]
            if message.get("tool_calls") == []:  # and some templates would write this as a call
                del message["tool_calls"]
        options = {name: body[name] for name in ("tools", "documents") if name in body}
        options["continue_final_message"] = body.get("continue_final_message", False)
        options["add_generation_prompt"] = body.get("add_generation_prompt", True)
        return body["messages"], options | body.get("chat_template_kwargs", {})
