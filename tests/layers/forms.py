from jaxvision.layers.lowerings import lowered


def as_form(fast, function):
    """`function`, with its layers fast or plain."""

    def call(*args, **kwargs):
        with lowered(fast):
            return function(*args, **kwargs)

    return call
