// A gateway in front of three worker processes. It authenticates each call, validates the request, and passes a worker's tokens on.
// It needs zod: `npm install zod`.
import { fork } from 'node:child_process'
import { once } from 'node:events'
import { setTimeout as sleep } from 'node:timers/promises'
import { RpcClient, RpcServer, validated } from 'weftnet'
import { z } from 'zod'

const WORKERS = 3
const USERS_BY_KEY = new Map([['key-of-ada', 'ada']])
const Prompt = z.object({ text: z.string().min(1), maxTokens: z.int().min(1).max(1000).default(100) })

async function work() {
  const server = await RpcServer.listen('127.0.0.1:0', {
    // The signal aborts when the gateway's own caller gives up.
    async *generate({ user, text, maxTokens }, { signal }) {
      for (const token of `${user} said ${text}`.split(' ').slice(0, maxTokens)) yield sleep(5, token, { signal })
    },
  })
  process.once('SIGTERM', () => server.close())
  process.send(`${server.address}`, () => process.disconnect())
}

async function authenticate({ headers, state }, next) {
  state.user = USERS_BY_KEY.get(headers.key)
  if (!state.user) throw Object.assign(new Error('the key is unknown'), { code: 'E_DENIED' })
  await next()
}

function openGateway(workers) {
  // With `parent`, the worker's call has the caller's deadline, and ends when the caller cancels.
  const generate = (prompt, call) => workers.stream('generate', { ...prompt, user: call.state.user }, { parent: call })
  return RpcServer.listen('127.0.0.1:0', { generate: validated(Prompt, generate) }, { use: [authenticate] })
}

async function ask(client, prompt, options) {
  const tokens = []
  try {
    for await (const token of client.stream('generate', prompt, { timeoutMs: 10_000, ...options })) tokens.push(token)
    return tokens.join(' ')
  } catch (error) {
    if (error.code !== 'ERR_REMOTE') throw error
    return `refused with ${error.cause.code}`
  }
}

async function main() {
  const children = Array.from({ length: WORKERS }, () => fork(process.argv[1], ['worker']))
  const servers = await Promise.all(children.map(async (child) => (await once(child, 'message'))[0]))
  const workers = await RpcClient.connect({ servers })
  const gateway = await openGateway(workers)

  const client = await RpcClient.connect(gateway.address, { headers: { key: 'key-of-ada' } })
  const answers = await Promise.all([
    ask(client, { text: 'hello' }),
    ask(client, { text: 'one two three', maxTokens: 4 }),
    ask(client, { text: '' }),
    ask(client, { text: 'hello' }, { headers: { key: 'a guess' } }),
  ])
  console.log(answers.join('\n'))

  for (const end of [client, gateway, workers]) await end.close()
  for (const child of children) child.kill()
}

await (process.argv[2] ? work() : main())
