from jetllama.cli import convert as command


def convert(source, target, **flags):
    command.run(command.ConvertFlags(str(source), str(target), **flags))
    return target
