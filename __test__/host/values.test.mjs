// Values and errors between processes and languages, and the memory that they can make a server hold.
import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { isDeepStrictEqual } from 'node:util'
import test from 'ava'
import { decode, encode } from 'weftnet'
import { child, root } from '../helpers/child.mjs'
import { isPending, MiB, sleep, until } from '../helpers/fabric.mjs'
import { collect, dial, feed, gate, serve, served } from '../helpers/patterns.mjs'
import { Values } from '../helpers/values.mjs'

const SEEDS = Number(process.env.WEFTNET_RULE_SEEDS ?? 300)
const list = (length, make) => Array.from({ length }, (_, index) => make(index))
const thrower = (thrown) => () => Promise.reject(thrown)
const failureOf = (t, call) => t.throwsAsync(call, { code: 'ERR_REMOTE' })
const fieldsOf = ({ name, message, code, details }) => ({ name, message, code, details })

/** A Rust server, which `scripts/test-tcp` builds. It passes some calls on to `next`. */
async function rustServer(t, ...next) {
  const rust = spawn(`${root}target/debug/weftnet-interop`, ['values', ...next.map(String)])
  t.teardown(() => rust.kill())
  return `${(await once(rust.stdout, 'data'))[0]}`.trim()
}

test('from Node to Node any value arrives equal: as a request, a reply, an item and a publication', async (t) => {
  const [client] = await served(t, { echo: (value) => value, each: (items) => items })
  const [publisher, subscriber] = await feed(t)
  const values = list(SEEDS, (seed) => new Values(seed).value(seed % 4))
  async function* items() {
    yield* values
  }
  const published = collect(await subscriber.subscribe(['values']))
  for (const value of values) await publisher.publish('values', encode(value))
  await publisher.close({ end: true })
  for (const arrived of [
    await Promise.all(values.map((value) => client.call('echo', value))),
    await collect(client.stream('each', items())),
    (await published).map(({ data }) => decode(data)),
  ]) {
    t.is(arrived.length, SEEDS)
    t.is(
      values.findIndex((value, seed) => !isDeepStrictEqual(arrived[seed], value)),
      -1,
    )
  }
})

test('what Rust has sent to Node, it reads back equal, and sends again equal', async (t) => {
  const rust = await dial(t, await rustServer(t))
  for (let seed = 0; seed < SEEDS; seed++) {
    const tree = await rust.call('make', seed)
    t.true(await rust.call('matches', [seed, tree]), `seed ${seed}`)
    t.true(isDeepStrictEqual(await rust.call('tree', tree), tree), `seed ${seed}`)
  }
})

test('what Node sends to a Rust type comes back equal, or is refused with its path', async (t) => {
  const rust = await dial(t, await rustServer(t))
  const isInteger = (value, least, most) =>
    (typeof value === 'bigint' || (Number.isInteger(value) && Math.abs(value) <= 2 ** 53)) &&
    value >= least &&
    value <= most
  const asInteger = (value) => (value >= -(2 ** 31) && value < 2 ** 32 ? Number(value) + 0 : BigInt(value))
  const integer = (least, most) => (value) => (isInteger(value, least, most) ? [asInteger(value)] : [])
  const isExact = (value) =>
    typeof value === 'number' || (isInteger(value, -(2n ** 63n), 2n ** 64n - 1n) && BigInt(Number(value)) === value)
  const fitsF32 = (value) =>
    isExact(value) && Number.isFinite(Math.fround(Number(value))) === Number.isFinite(Number(value))
  /** For each method, what it must return for a value, or nothing if it must refuse the value. */
  const types = {
    u8: integer(0, 255),
    i32: integer(-(2 ** 31), 2 ** 31 - 1),
    u64: integer(0, 2n ** 64n - 1n),
    u128: integer(0, 2n ** 128n - 1n),
    i128: integer(-(2n ** 127n), 2n ** 127n - 1n),
    f64: (value) => (isExact(value) ? [Number(value)] : []),
    f32: (value) => (fitsF32(value) ? [Math.fround(Number(value))] : []),
  }
  let accepted = 0
  for (let seed = 0; seed < SEEDS; seed++) {
    const values = new Values(seed)
    const [value, text] = [values.pick([values.number(), values.scalar(), values.value(1)]), values.string()]
    const outcomeOf = (method, request, path) =>
      rust.call(method, request).then(
        (reply) => [reply],
        ({ cause }) => (cause.message.startsWith(`a value cannot be read: value${path}: `) ? [] : cause),
      )
    for (const [method, expected] of Object.entries(types)) {
      t.deepEqual(await outcomeOf(method, value, ''), expected(value), `seed ${seed}, ${method}`)
      accepted += expected(value).length
    }
    const tree = { List: ['Unit', { Named: { inner: { Text: text } } }] }
    t.deepEqual(await outcomeOf('tree', tree, '.List[1].Named.inner.Text'), text.isWellFormed() ? [tree] : [])
  }
  t.true(accepted > SEEDS / 2 && accepted < 5 * SEEDS, `${accepted}`)
  t.is(await rust.call('number', 1_700_000_000_000), 1_700_000_000_000)
  t.deepEqual(
    await rust.call(
      'ids',
      new Map([
        [2n ** 40n, 1],
        [7, 2],
      ]),
    ),
    { 7: 2, [2 ** 40]: 1 },
  )
})

test('an error keeps its name, code and details through gateways in both languages, and nothing else', async (t) => {
  const details = { used: 7, limits: Float32Array.of(0.5), when: new Map([[1, new Date(0)]]) }
  const error = Object.assign(new RangeError('over quota', { cause: 'secret' }), {
    code: 429,
    details,
    token: 'secret',
  })
  const service = {
    error: thrower(error),
    value: thrower({ status: 404 }),
    text: thrower('plain'),
    bare: thrower(new Error('bare')),
  }
  const [origin, server] = await served(t, service)
  const rust = await dial(t, await rustServer(t, server.address))
  const [gateway] = await served(t, {
    relay: (method) => rust.call('relay', method),
    quota: () => rust.call('over quota'),
  })
  for (const [method, expected] of Object.entries({
    error: { name: 'RangeError', message: 'over quota', code: 429, details },
    value: { name: 'Error', message: 'a value that is no Error', details: { status: 404 } },
    text: { name: 'Error', message: 'plain', details: 'plain' },
    bare: { name: 'Error', message: 'bare' },
  }))
    for (const call of [() => origin.call(method), () => gateway.call('relay', method)]) {
      const { cause } = await failureOf(t, call)
      t.deepEqual(fieldsOf(cause), fieldsOf(expected))
      t.deepEqual(
        Object.keys(cause),
        ['code', 'details'].filter((key) => key in expected),
      )
      t.false('cause' in cause)
    }
  const quota = { used: 7, limits: Float32Array.of(0.5) }
  t.like((await failureOf(t, gateway.call('quota'))).cause, { code: 'E_QUOTA', details: quota })
  t.deepEqual([await rust.call('quota of', 'error'), await rust.call('quota of', 'bare')], [quota, null])
  t.regex((await failureOf(t, rust.call('quota of', 'value'))).message, /missing field `used`/)
})

test('an error whose details cannot be sent still arrives, and says why they are left out', async (t) => {
  const failing = (details) => thrower(Object.assign(new Error('failed'), { code: 'E_FAILED', details }))
  const server = await serve(t, { strange: failing({ retry: () => {} }), huge: failing(Buffer.alloc(MiB)) })
  const rust = await dial(t, await rustServer(t, server.address))
  const [gateway] = await served(t, { relay: (method) => rust.call('relay', method) })
  for (const [method, why] of [
    ['strange', /failed \(its details are left out: details\.retry is a function/],
    ['huge', /left out: they have 1048584 bytes, and may have 1048576/],
  ]) {
    const { cause, message } = await failureOf(t, gateway.call('relay', method))
    t.deepEqual(fieldsOf(cause), fieldsOf({ name: 'Error', message: 'failed', code: 'E_FAILED' }))
    t.regex(message, why)
  }
  t.regex((await failureOf(t, rust.call('huge details'))).message, /huge \(its details are left out: they have/)
})

test('small requests that decode into much make their calls wait, and hold up no other method', async (t) => {
  const serveRows = async ({ RpcServer, freePort, tell }) => {
    const running = []
    const server = await RpcServer.listen(freePort, {
      store: (rows) => new Promise((resolve) => running.push(() => resolve(rows.length))),
      countRunning: () => running.length,
      finishOne: () => running.shift()(),
    })
    await tell(server.address)
  }
  const client = await dial(t, await child(t, serveRows, null, { flags: ['--max-old-space-size=384'] }).next())
  const rows = Array(1_000_000).fill({})
  const calls = list(10, () => client.call('store', rows))
  for (let left = calls.length; left > 0; left--) {
    await until(async () => (await client.call('countRunning')) >= Math.min(3, left))
    await sleep(left === calls.length ? 500 : 0)
    t.is(await client.call('countRunning'), Math.min(3, left))
    await client.call('finishOne')
  }
  t.deepEqual(await Promise.all(calls), Array(10).fill(1_000_000))
})

for (const language of ['Node', 'Rust'])
  test(`streams that hold large requests get their credit while many more wait, on a ${language} server`, async (t) => {
    async function* count() {
      for (let index = 0; index < 100; index++) yield index
    }
    const client = await dial(t, language === 'Rust' ? await rustServer(t) : (await serve(t, { count })).address)
    const request = Buffer.alloc(16 * MiB)
    const streams = await Promise.all(list(50, () => collect(client.stream('count', request))))
    t.deepEqual(streams, Array(50).fill(list(100, (index) => index)))
  })

test('calls that wait for room can be given up, and large requests that strays hold make a method refuse', async (t) => {
  const [release, started] = [gate(), []]
  const hold = ({ id }) => started.push(id) && release
  const [client] = await served(t, { hold, count: () => started.length })
  const numbers = Array(4_000_000).fill(0)
  const stops = list(5, () => new AbortController())
  const calls = stops.map(({ signal }, id) =>
    client.call('hold', { id, numbers }, { signal }).catch(({ name }) => name),
  )
  await until(() => started.length === 3)
  const waiting = [0, 1, 2, 3, 4].filter((id) => !started.includes(id))
  t.true(await isPending(calls[waiting[0]]))
  for (const id of [...waiting, ...started]) stops[id].abort()
  t.deepEqual(await Promise.all(calls), Array(5).fill('AbortError'))
  await t.throwsAsync(client.call('hold', { id: 5 }), { code: 'ERR_OVERLOADED' })
  t.is(await client.call('count'), 3)
  release.open('done')
  t.is(await client.call('hold', { id: 6 }), 'done')
})
