"""The base of every set of options, and the value types that they share."""

from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from tnd.errors import InputError, unknown_name

#: The names of TensorLy, xeofs and scikit-learn, each with tnd's own and what to know of it.
_OF_OTHER_LIBRARIES = {
    "dim": ("rows", ""),
    "l2_reg": ("ridge", ""),
    "modes": ("dims", ""),
    "n_components": ("rank", ""),
    "n_init": ("starts", ""),
    "n_iter_max": ("max_iter", ""),
    "n_modes": ("rank", ""),
    "nn_modes": ("nonnegative", ""),
    "random_state": ("seed", ""),
    "standardize": ("scale", ", with the dim of the samples"),
    "use_coslat": ("dim_weights", ", with the value coslat"),
}


def unknown_option(name: str, known: Collection[str], spell: Callable[[str], str] = str) -> InputError:
    """The error for an option that is not one of `known`. `spell` gives a name as the user would type it."""
    ours, remark = _OF_OTHER_LIBRARIES.get(name, (None, ""))
    if ours is not None and ours in known:
        return InputError(f"unknown option {spell(name)!r}; in tnd that is {spell(ours)!r}{remark}")
    if name == "mask":
        return InputError(f"unknown option {spell(name)!r}; set the cells to leave out to NaN: x.where(mask)")
    return unknown_name("option", spell(name), map(spell, known))


class Options(BaseModel):
    """Subclasses declare one field an option, with its type, default and `description`."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Check `values`, and raise an `InputError` of one line for the first bad one."""
        for name in values:
            if name not in cls.model_fields:
                raise unknown_option(name, cls.model_fields)
        try:
            return cls(**values)
        except ValidationError as error:
            raise InputError(cls._explain(error, values)) from None

    @classmethod
    def _explain(cls, error: ValidationError, values: Mapping[str, Any]) -> str:
        problems = error.errors()
        if not problems[0]["loc"]:
            return problems[0]["msg"].removeprefix("Value error, ")
        name = str(problems[0]["loc"][0])
        description = cls.model_fields[name].description
        if name not in values:
            return f"{name} is required. {description}"
        # A union reports once for each member, so only the option's own help is a fair summary.
        reason = problems[0]["msg"].removeprefix("Value error, ") if len(problems) == 1 else description
        return f"{name} cannot be {values[name]!r:.80}: {reason}"

    def record(self) -> dict[str, Any]:
        """The options as JSON values, to be saved with a result."""
        return self.model_dump(mode="json", fallback=lambda value: f"<{type(value).__name__}>")


def described(field: FieldInfo) -> str:
    """An option's help, with its default unless that is off or empty, or the help itself tells it."""
    text = field.description or ""
    default = field.default
    if field.is_required():
        return f"{text} Required."
    if "Default:" in text or field.default_factory or default is False or default in (None, (), {}):
        return text
    return f"{text} Default: {','.join(map(str, default)) if isinstance(default, tuple) else default}."


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give a number")
    return value


def as_sequence(value: Any) -> Any:
    return (value,) if isinstance(value, str) or hasattr(value, "__index__") else value


Count = Annotated[int, Field(ge=1), BeforeValidator(_refuse_bool)]
Seed = Annotated[int, Field(ge=0, description="Seed of the random numbers.")]
# Dims are names or axis numbers; a single one needs no list around it.
Dims = Annotated[
    tuple[str | Annotated[int, BeforeValidator(_refuse_bool)], ...], BeforeValidator(as_sequence)
]
