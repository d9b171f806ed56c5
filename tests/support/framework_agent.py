"""An agent on Pydantic AI."""

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.support.programs import add


async def with_pydantic_ai(base_url, api_key, row):
    model = OpenAIChatModel("any", provider=OpenAIProvider(base_url=base_url, api_key=api_key))
    result = await Agent(model, instructions="Be brief.", tools=[add]).run(row["prompt"])
    return float("yes" in result.output) + len(result.all_messages()) / 8
