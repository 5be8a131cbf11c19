// Services and feeds with Rust at the other end, which is `crates/weftnet-interop/src/services.rs`.
import { execFile, spawn } from 'node:child_process'
import { once } from 'node:events'
import { promisify } from 'node:util'
import test from 'ava'
import { Subscriber, validated } from 'weftnet'
import { z } from 'zod'
import { resultOf, root } from '../helpers/child.mjs'
import { finish, start } from '../helpers/command.mjs'
import { until } from '../helpers/fabric.mjs'
import { isolated, needingNamespaces } from '../helpers/namespaces.mjs'
import { collect, dial, managerOf, publish, serve } from '../helpers/patterns.mjs'

const program = `${root}target/debug/weftnet-interop`

async function listeningRust(t, role) {
  const rust = spawn(program, ['services', role], { stdio: ['ignore', 'pipe', 'inherit'] })
  const exited = once(rust, 'exit')
  t.teardown(() => rust.kill())
  return { addresses: `${(await once(rust.stdout, 'data'))[0]}`.trim().split(' '), exited }
}

async function linesOfRust(role, peers) {
  const words = ['services', role, ...peers.map(({ address }) => `${address}`)]
  return (await promisify(execFile)(program, words, { timeout: 60_000 })).stdout.trim().split('\n')
}

async function command(t, line) {
  const { code, stdout } = await finish(start(t, line))
  return [code, line.includes('--json') ? JSON.parse(stdout) : `${stdout}`]
}

const portOf = (address) => Number(address.split(':').at(-1))
const FEED = ['state.a', 'state.b', 'live']

test('Node heeds the readiness of a Rust server, whose layer reads its headers', async (t) => {
  const [address] = (await listeningRust(t, 'serve')).addresses
  const headers = { user: 'ada' }
  const [direct, other] = [await dial(t, address), await serve(t, { who: () => 'node' })]
  const refusal = await t.throwsAsync(direct.call('who'), { code: 'ERR_REMOTE' })
  t.like(refusal.cause, { code: 'E_USER', message: 'name a user' })

  const client = await dial(t, { servers: [address, other.address] }, { headers })
  const answersAt = async (...readiness) => {
    const states = () => client.stats().servers.map(({ isConnected, isReady }) => isConnected && `${isReady}`)
    await until(() => `${states()}` === `${readiness}`)
    return [...new Set(await Promise.all(Array.from({ length: 20 }, () => client.call('who'))))].sort()
  }
  t.deepEqual(await answersAt(false, true), ['node'])
  await direct.call('set ready', true, { headers })
  t.deepEqual(await answersAt(true, true), ['node', 'rust for ada'])
  await direct.call('set ready', false, { headers })
  t.deepEqual(await answersAt(false, true), ['node'])
})

test('probe and info tell of a Rust server', async (t) => {
  const [address] = (await listeningRust(t, 'serve')).addresses
  const ask = () => Promise.all([command(t, `probe ${address}`), command(t, `info ${address} --json`)])
  const info = (ready) => [0, { kind: 'server', ready, methods: ['set ready', 'who'] }]
  t.deepEqual(await ask(), [[1, ''], info(false)])
  const client = await dial(t, address, { headers: { user: 'ada' } })
  await client.call('set ready', true)
  await until(() => client.stats().servers[0].isReady)
  t.deepEqual(await ask(), [[0, 'ready\n'], info(true)])
})

test('Rust heeds the readiness of Node servers, and reads the refusals of middleware and of a schema', async (t) => {
  const authenticate = async ({ headers, state }, next) => {
    if (!headers.user) throw Object.assign(new Error('name a user'), { code: 'E_USER' })
    state.user = headers.user
    await next()
  }
  const serviceOf = (index) => ({
    who: (_, { state }) => `${index} for ${state.user}`,
    'set ready'(isReady) {
      servers[1 - index].setReady(!isReady)
      servers[index].setReady(isReady)
    },
    checked: validated(z.object({ name: z.string('no name'), age: z.number().min(0, 'too young') }), () => t.fail()),
  })
  const servers = await Promise.all([0, 1].map((index) => serve(t, serviceOf(index), { use: [authenticate] })))
  servers[1].setReady(false)
  t.deepEqual(await linesOfRust('call', servers), [
    '{"0 for ada"}',
    '{"1 for ada"}',
    'Some("E_USER") name a user',
    'Some("ERR_INVALID") ["name"] no name',
    'Some("ERR_INVALID") ["age"] too young',
  ])
})

test('Node gets the retained messages of two Rust publishers, which probe and info tell of', async (t) => {
  const { addresses, exited } = await listeningRust(t, 'publish')
  t.deepEqual(await command(t, `probe ${addresses[0]}`), [0, 'ready\n'])
  const [code, { kind, retained }] = await command(t, `info ${addresses[0]} --json`)
  const listed = retained.map(({ topic, byteLength }) => `${topic} ${byteLength}`)
  t.deepEqual([code, kind, listed], [0, 'publisher', ['state.a 2000', 'state.b 2000', '7 5']])

  const subscriber = await Subscriber.connect({ publishers: addresses }, { manager: managerOf(t) })
  const all = await collect(await subscriber.subscribe({ prefix: 'state.' }, { queueBytes: 1000 }))
  const textsFrom = (port) => all.filter(({ publisher }) => publisher.port === port).map(({ data }) => `${data}`.trim())
  t.deepEqual([all.length, ...addresses.map(portOf).map(textsFrom)], [6, FEED, FEED])
  t.deepEqual(await exited, [0, null])
})

test('Rust gets the retained messages of two Node publishers', async (t) => {
  const publishers = [await publish(t), await publish(t)]
  for (const publisher of publishers) {
    for (const topic of ['state.a', 'state.forgotten', 'state.b', 'other'])
      await publisher.publish(topic, topic.padEnd(2000), { retain: true })
    publisher.forget('state.forgotten')
  }
  const feeding = async () => {
    await Promise.all(publishers.map((publisher) => once(publisher, 'subscribe')))
    for (const publisher of publishers) {
      await publisher.publish('state.a', 'live')
      await publisher.close({ end: true })
    }
  }
  const [, lines] = await Promise.all([feeding(), linesOfRust('subscribe', publishers)])
  const words = lines.map((line) => line.split(' '))
  const textsFrom = ({ address }) => words.filter(([port]) => port === `${address.port}`).map(([, text]) => text)
  t.deepEqual([lines.length, ...publishers.map(textsFrom)], [6, FEED, FEED])
})

needingNamespaces(test)(
  'a Rust client follows a name as its servers come, restart and go, and no call fails',
  async (t) => {
    const scale = async ({ RpcServer, sleep, until, tell }, program) => {
      const [{ spawn }, { once }] = [await import('node:child_process'), await import('node:events')]
      const { writeFileSync } = await import('node:fs')
      const name = (...hosts) => writeFileSync('/etc/hosts', hosts.map((host) => `127.0.0.${host} workers\n`).join(''))
      let [printed, isOver] = ['', false]
      const serve = (host, label) =>
        RpcServer.listen(`127.0.0.${host}:7000`, { who: () => sleep(5, isOver ? 'stop' : label) })
      const [first, second] = [await serve(2, 'first'), await serve(3, 'second')]
      name(2, 3)
      const rust = spawn(program, ['services', 'follow', 'workers:7000'], { stdio: ['ignore', 'pipe', 'inherit'] })
      rust.stdout.on('data', (text) => {
        printed += text
      })
      process.on('exit', () => rust.kill())
      const exited = once(rust, 'close').then(([code]) => (code === 0 ? code : process.exit(1)))
      const heardFrom = (...labels) => until(() => labels.every((label) => printed.includes(label)))
      await heardFrom('first', 'second')

      const added = await serve(4, 'added')
      name(2, 3, 4)
      await heardFrom('added')
      await first.close()
      const restarted = await serve(2, 'restarted')
      await heardFrom('restarted')
      name(2, 4)
      await until(() => second.stats().clients === 0)
      isOver = true
      await exited
      const servers = [first, second, added, restarted]
      const failed = servers.map((server) => server.stats().methods.who.failed)
      await Promise.all(servers.map((server) => server.close()))
      await tell({ answers: printed.trim().split('\n').sort(), failed })
    }
    const ownHosts = isolated('mount -t tmpfs none /run; : > /run/hosts; mount --bind /run/hosts /etc/hosts')
    t.deepEqual(await resultOf(t, scale, program, { ...ownHosts, lifeMs: 60_000 }), {
      answers: ['added', 'first', 'restarted', 'second', 'stop'],
      failed: [0, 0, 0, 0],
    })
  },
)
