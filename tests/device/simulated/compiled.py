"""The kernels' compiled PTX on the simulated GPU, for KUBEREFIT_TEST_DEVICE=ptx."""

from tests.device.simulated import machine
from tests.kernels import ptx

install = ptx.import_triton


def launch(kernel, programs, *tensors, **options):
    constants = {name: options[name] for name in kernel.arg_names[2:]}
    program = ptx.program(kernel, **constants)

    def work():
        if fault := program.run(programs, [t.data_ptr() for t in tensors], machine.SPACE):
            machine.fault(f"{kernel.__name__} with {constants} has {fault}")

    machine.current_stream().add(work)
