"""An error carries its code and field, and each protocol answers it by its class."""

import pickle

from jetllama import errors
from jetllama.server.dialects.dialect import http_status
from jetllama.server.dialects.openai.chat import OpenAIChat
from jetllama.server.grpc.dialect import JetStreamGrpc


class OutOfTeaError(errors.RequestError):
    code = "out_of_tea"


def test_a_new_kind_of_request_error_is_a_400_with_its_own_code_and_field():
    error = OutOfTeaError("there is no tea", field="drink")
    status, body = http_status(error), OpenAIChat.error_body(error)
    assert (status, body["error"]["code"], body["error"]["param"]) == (400, "out_of_tea", "drink")
    assert JetStreamGrpc.error_status(error)[0].name == "INVALID_ARGUMENT"


def test_an_error_keeps_its_field_between_processes():
    error = pickle.loads(pickle.dumps(OutOfTeaError("there is no tea", field="drink")))
    assert (str(error), error.field) == ("there is no tea", "drink")
