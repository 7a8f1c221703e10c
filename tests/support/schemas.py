"""Random JSON schemas, small enough that a random model finishes most of its answers."""

KEYS = ["a", "b", "name", "君", 'q"uote', "back\\slash", "new\nline", "", "</s>", "type", "const"]
CONSTANTS = [None, True, 0, -7, 2.5, 1e-7, "", "é🦊", "<s>", "\x00\x7f", [1, "x"], {"k": []}]
PATTERNS = ["^[a-c]{1,3}$", r"^\d{2}-\w$", "^(on|off)$", '^["\\\\]{2}$', "^[ぁ-ん]{2}$"]


def random_schema(rng):
    definitions = {}
    schema = _schema(rng, 3, definitions)
    return schema | ({"$defs": definitions} if definitions else {})


def _schema(rng, depth, definitions):
    kinds = ["integer", "number", "string", "pattern", "format", "enum", "const", "types"]
    kinds += ["object", "array", "tuple", "map", "anyOf", "oneOf", "allOf", "$ref"] * depth

    def inner():
        return _schema(rng, depth - 1, definitions)

    low = rng.choice([0, 1, -3, 17, -120, 995])
    high = low + rng.choice([2, 7, 110])
    bounds = {
        rng.choice(["minimum", "exclusiveMinimum"]): low,
        rng.choice(["maximum", "exclusiveMaximum"]): high,
    }
    match rng.choice(kinds):
        case "integer":
            multiple = {"multipleOf": 3} if high - low > 3 and rng.random() < 0.4 else {}
            return {"type": "integer", **bounds, **multiple}
        case "number":
            shift = rng.choice([0, 0.5, 0.25, -0.1, 0.99])
            return {"type": "number", **{k: round(v + shift, 2) for k, v in bounds.items()}}
        case "string":
            return {
                "type": "string",
                "minLength": rng.randint(0, 2),
                "maxLength": rng.randint(2, 5),
            }
        case "pattern":
            return {"type": "string", "pattern": rng.choice(PATTERNS)}
        case "format":
            return {"type": "string", "format": rng.choice(["date", "ipv4", "uuid"])}
        case "enum":
            return {"enum": rng.sample(CONSTANTS, 3)}
        case "const":
            return {"const": rng.choice(CONSTANTS)}
        case "types":
            return {"type": ["boolean", "null", "integer"], **bounds}
        case "object":
            keys = rng.sample(KEYS, rng.randint(0, 3))
            required = rng.sample(keys, rng.randint(0, len(keys)))
            fields = {"properties": {key: inner() for key in keys}, "required": required}
            return {"type": "object", **fields, "additionalProperties": False}
        case "map":
            fields = {"patternProperties": {"^[xy]$": inner()}, "additionalProperties": False}
            return {"type": "object", **fields, "minProperties": 1, "maxProperties": 2}
        case "array":
            return {"type": "array", "items": inner(), "minItems": rng.randint(0, 2), "maxItems": 2}
        case "tuple":
            return {"type": "array", "prefixItems": [inner(), inner()], "items": False}
        case "anyOf":
            return {"anyOf": [inner(), inner()]}
        case "oneOf":
            return {"oneOf": [{"type": "null"}, {"type": "array", "items": inner(), "maxItems": 1}]}
        case "allOf":
            return {"allOf": [{"type": "integer", **bounds}, {"minimum": low + 1}]}
    target = inner()
    definitions[name := f"d{len(definitions)}"] = target
    return {"$ref": f"#/$defs/{name}"}


# Schemas whose keywords interact, over so few values that a test can try them all.

SCALARS = [None, True, 0, 1, 2.5, "", "a", "ab"]


def tangled_schema(rng, depth=2):
    schema = {}
    for _ in range(rng.randint(1, 3)):
        schema |= _tangle(rng, depth)
    return schema


def _tangle(rng, depth):
    def inner():
        return tangled_schema(rng, depth - 1) if depth else rng.choice([True, True, False])

    def keys(most=2):
        return rng.sample("abc", rng.randint(1, most))

    def branches():
        return [inner() for _ in range(rng.randint(2, 3))]

    leaves = [
        lambda: {"type": rng.choice(["object", "object", "array", "string", "integer", "number"])},
        lambda: {"enum": rng.sample(SCALARS, 3)},
        lambda: {"const": rng.choice(SCALARS)},
        lambda: {"required": keys()},
        lambda: {rng.choice(["minimum", "exclusiveMaximum"]): 1},
        lambda: {rng.choice(["minLength", "maxLength", "minItems", "maxItems"]): 1},
        lambda: {rng.choice(["minProperties", "maxProperties"]): rng.randint(1, 2)},
        lambda: {"pattern": rng.choice(["^a", "b$", "^(?!ab)", "^(?=.*b)a"])},
        lambda: {"dependentRequired": {rng.choice("abc"): keys()}},
        lambda: {"propertyNames": rng.choice([{"enum": keys()}, {"pattern": "[ab]"}])},
        lambda: {"items": {"enum": rng.sample(SCALARS, 2)}, "uniqueItems": True},
    ]
    nodes = [
        lambda: {"properties": {key: inner() for key in keys(3)}},
        lambda: {"properties": {key: inner() for key in keys(3)}, "additionalProperties": False},
        lambda: {"patternProperties": {each: inner() for each in rng.sample(KEY_PATTERNS, 2)}},
        lambda: {rng.choice(["oneOf", "oneOf", "anyOf", "allOf"]): branches()},
        lambda: {"if": inner(), "then": inner(), "else": inner()},
        lambda: {"dependentSchemas": {rng.choice("abc"): inner()}},
        lambda: {rng.choice(["not", "not", "contains", "unevaluatedProperties"]): inner()},
    ]
    return rng.choice(nodes if depth and rng.random() < 0.6 else leaves)()


KEY_PATTERNS = ["^a", "[ab]", "^c$", "^(?!b)"]


def small_value(rng):
    match rng.choice(["scalar", "array", "object", "object"]):
        case "scalar":
            return rng.choice(SCALARS)
        case "array":
            return rng.choices(SCALARS, k=rng.randint(0, 2))
    return {key: rng.choice(SCALARS) for key in rng.sample("abc", rng.randint(0, 3))}
