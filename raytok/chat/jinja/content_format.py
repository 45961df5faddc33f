"""Whether vLLM gives a template each message's content as a list of parts, or as one string.

It goes by the template's syntax: parts, if some loop runs over a message's content. The ids are
vLLM's only if this follows it where it is wrong, too.
"""

from collections.abc import Iterator

from jinja2 import nodes

from raytok.chat.jinja.environment import parse


def takes_parts(source: str, tokenizer_name: str) -> bool:
    tree = parse(source, tokenizer_name)
    loops, chats = list(tree.find_all(nodes.For)), _names_for_the_chat(tree)
    targets = [_name(loop.target) for loop in loops if _name(_unwrapped(loop.iter)) in chats]
    if None in targets:
        return False
    messages = set(filter(None, targets))
    # By loop: the plain names that stand for content there.
    in_macros: dict[int, set[str]] = {}
    for macro in tree.find_all(nodes.Macro):
        given = set(_given_content(macro, tree, messages))
        for loop in macro.find_all(nodes.For):
            in_macros[id(loop)] = given or in_macros.get(id(loop), set())
    for loop in loops:
        names = in_macros.get(id(loop), {"content"})
        if _is_content(loop.iter, messages) or _name(loop.iter) in names:
            return isinstance(loop.target, nodes.Name)
    return False


def _names_for_the_chat(tree: nodes.Template) -> set[str]:
    """`messages`, and whatever is set to it or to a slice of it."""
    copies = []
    for assignment in tree.find_all(nodes.Assign):
        target, value = _name(assignment.target), assignment.node
        copies.append((target, _name(_unwrapped(value))))
        if isinstance(value, nodes.Call) and _name(value.node) == "namespace":
            copies += [(f"{target}.{k.key}", _name(_unwrapped(k.value))) for k in value.kwargs]
    names = {"messages"}
    while new := {target for target, origin in copies if target and origin in names} - names:
        names |= new
    return names


def _given_content(macro: nodes.Macro, tree: nodes.Template, messages: set[str]) -> Iterator[str]:
    """The parameters to which some call passes a message's content."""
    parameters = [parameter.name for parameter in macro.args]
    for call in tree.find_all(nodes.Call):
        if _name(call.node) == macro.name:
            keywords = [(k.key, k.value) for k in call.kwargs if k.key in parameters]
            for name, value in [*zip(parameters, call.args, strict=False), *keywords]:
                if _is_content(value, messages):
                    yield name


def _is_content(node: nodes.Node, messages: set[str]) -> bool:
    match _unwrapped(node):
        case (
            nodes.Getattr(node=holder, attr="content")
            | nodes.Getitem(node=holder, arg=nodes.Const(value="content"))
        ):
            return _name(holder) in messages
    return False


def _unwrapped(node: nodes.Node | None) -> nodes.Node | None:
    """Without its filters, tests and slices."""
    match node:
        case nodes.Filter() | nodes.Test() | nodes.Getitem(arg=nodes.Slice()):
            return _unwrapped(node.node)
    return node


def _name(node: nodes.Node | None) -> str | None:
    match node:
        case nodes.Name(name=name):
            return name
        case nodes.NSRef(name=name, attr=attribute):
            return f"{name}.{attribute}"
        case nodes.Getattr(node=holder, attr=attribute) if _name(holder):
            return f"{_name(holder)}.{attribute}"
    return None
