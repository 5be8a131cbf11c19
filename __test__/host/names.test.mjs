// One name that stands for many servers, as a headless Kubernetes service does. Each test has a network and a hosts file of its own.
import ava from 'ava'
import { identity, selfSigned, signed } from '../helpers/certificates.mjs'
import { resultOf } from '../helpers/child.mjs'
import { isolated, needingNamespaces } from '../helpers/namespaces.mjs'

const test = needingNamespaces(ava)
const OWN_HOSTS = 'mount -t tmpfs none /run; : > /run/hosts; mount --bind /run/hosts /etc/hosts'

/** `main` also gets `list`, which sets the addresses of the name `workers`. */
function withName(t, main, input) {
  const source = `async (tools, input) => {
    const { writeFileSync } = await import('node:fs')
    const list = (...hosts) => writeFileSync('/run/hosts', hosts.map((host) => host + ' workers\\n').join(''))
    await tools.tell(await (${main})({ ...tools, list }, input))
    process.exit()
  }`
  return resultOf(t, source, input, { ...isolated(OWN_HOSTS), lifeMs: 120_000 })
}

test('a name is followed as it changes, and a failed lookup keeps the peers that are known', async (t) => {
  const main = async ({ Publisher, RpcClient, RpcServer, Subscriber, list, until }) => {
    for (const host of ['127.0.0.2', '127.0.0.3', '127.0.0.4']) {
      await RpcServer.listen(`${host}:7000`, { where: () => host })
      await (await Publisher.listen(`${host}:7001`)).publish('where', host, { retain: true })
    }
    const unknown = await RpcClient.connect({ servers: ['workers:7000'] }).catch(({ code }) => code)
    setTimeout(list, 200, '127.0.0.2', '127.0.0.3')
    const client = await RpcClient.connect({ servers: ['workers:7000'] }, { retry: true })
    const subscription = await (await Subscriber.connect({ publishers: ['workers:7001'] })).subscribe('where')
    const [heard, errors] = [[], []]
    subscription
      .on('message', (data) => heard.push(`${data}`))
      .on('gap', (gap) => heard.push(`lost ${gap.publisher.host}`))
    client.on('dialError', ({ code }) => errors.push(code))
    const connected = () => client.stats().servers.flatMap((it) => (it.isConnected ? it.address.host : []))
    const used = async () =>
      [...new Set(await Promise.all(Array.from({ length: 12 }, () => client.call('where'))))].sort()
    await until(() => connected().length === 2)
    const steps = [await used()]
    list()
    await until(() => errors.length > 0)
    steps.push(await used())
    list('127.0.0.3', '127.0.0.4')
    await until(() => `${connected().sort()}` === '127.0.0.3,127.0.0.4' && heard.length === 4)
    return { unknown, errors, steps: [...steps, await used()].map(String), heard: heard.sort() }
  }
  t.deepEqual(await withName(t, main), {
    unknown: 'ENOTFOUND',
    errors: ['ENOTFOUND'],
    steps: ['127.0.0.2,127.0.0.3', '127.0.0.2,127.0.0.3', '127.0.0.3,127.0.0.4'],
    heard: ['127.0.0.2', '127.0.0.3', '127.0.0.4', 'lost 127.0.0.2'],
  })
})

test('a feed ends though its name has an address of the other IP version, at which nothing listens', async (t) => {
  const main = async ({ Publisher, Subscriber, list }) => {
    list('::1', '127.0.0.2')
    const publisher = await Publisher.listen('127.0.0.2:7001')
    const subscription = await (await Subscriber.connect({ publishers: ['workers:7001'] })).subscribe('a')
    await publisher.close({ end: true })
    return subscription.receive().catch(({ code }) => code)
  }
  t.is(await withName(t, main), 'ERR_CLOSED')
})

test('with resumeTimeoutMs, a client does not wait out the outage of a server that is back at another address', async (t) => {
  const main = async ({ RpcClient, RpcServer, list, until }) => {
    const { spawn } = await import('node:child_process')
    const { once } = await import('node:events')
    const options = { resumeTimeoutMs: 600_000 }
    const program = `require('weftnet').RpcServer.listen('tcp://127.0.0.2:7000', { hang: () => new Promise(() => console.log()) },
      ${JSON.stringify(options)}).then(() => console.log())`
    const old = spawn(process.execPath, ['-e', program])
    process.on('exit', () => old.kill('SIGKILL'))
    await once(old.stdout, 'data')
    list('127.0.0.2')
    const clients = [
      await RpcClient.connect('workers:7000', options),
      await RpcClient.connect({ servers: ['workers:7000'] }, options),
    ]
    const lost = clients.map((client) => client.call('hang').catch(({ code }) => code))
    await until(() => clients.every((client) => client.stats().servers[0].running === 1))
    await once(old.stdout, 'data')
    old.kill('SIGKILL')
    await RpcServer.listen('127.0.0.3:7000', { ping: () => 'pong' }, options)
    list('127.0.0.3')
    return [...(await Promise.all(lost)), ...(await Promise.all(clients.map((client) => client.call('ping'))))]
  }
  t.deepEqual(await withName(t, main), ['ECONNRESET', 'ECONNRESET', 'pong', 'pong'])
})

/** Each change is made as an operator would make it, and the next waits until the client has caught up. */
async function churn({ RpcClient, RpcServer, list, seeded, sleep, until }, { seed, generations }) {
  const [random, servers] = [seeded(seed), new Map()]
  let [generation, lastHost, isOver, calls] = [0, 1, false, 0]
  const service = {
    double: (number) => sleep(random(20), 2 * number),
    async *count(last) {
      for (let step = 1; step <= last; step++) yield sleep(2, step)
    },
  }
  async function start(host = `127.0.0.${++lastHost}`) {
    servers.set(host, await RpcServer.listen(`tcp://${host}:7000`, service, { tls: generations[generation] }))
    list(...servers.keys())
  }
  async function stop(host) {
    const server = servers.get(host)
    servers.delete(host)
    const unlist = () => list(...servers.keys())
    // A name may change before its server closes, or after.
    if (random(2) === 0) unlist()
    const { abortedCalls } = await server.close()
    if (abortedCalls > 0) failures.push('aborted')
    unlist()
  }
  const failures = []
  for (let count = 0; count < 3; count++) await start()
  const client = await RpcClient.connect({ servers: ['workers:7000'] }, { tls: generations[0] })
  const isServing = (host) => servers.get(host).stats().methods.double.succeeded > 0
  const caughtUp = () => until(() => [...servers.keys()].every(isServing))
  async function work() {
    for (; !isOver; calls++) {
      const number = calls
      const items = []
      try {
        if (number % 10 === 0) for await (const item of client.stream('count', 5)) items.push(item)
        const isRight = number % 10 === 0 ? items.length === 5 : (await client.call('double', number)) === 2 * number
        if (!isRight) failures.push('wrong')
      } catch (error) {
        failures.push(error.message)
      }
    }
  }
  const workers = Array.from({ length: 16 }, work)
  const any = () => [...servers.keys()][random(servers.size)]
  const CHANGES = {
    up: () => start(),
    down: () => stop(any()),
    async roll() {
      for (const host of [...servers.keys()]) {
        await stop(host)
        await start(random(2) === 0 ? host : undefined)
        await caughtUp()
      }
    },
    // The new authority is trusted everywhere before any certificate is renewed, and the old one is dropped last.
    renew() {
      const [old, next] = [generations[generation], generations[++generation]]
      for (const parts of [{ ca: old.ca + next.ca }, { cert: next.cert, key: next.key }, { ca: next.ca }])
        for (const end of [client, ...servers.values()]) end.setSecureContext(parts)
    },
  }
  const changes = ['up', 'down', 'roll', 'renew', 'renew', 'up', 'down']
  while (changes.length > 0) {
    await caughtUp()
    await CHANGES[changes.splice(random(changes.length), 1)]()
  }
  await CHANGES.roll()
  isOver = true
  await Promise.all(workers)
  return { failures, isBusy: calls > 500 }
}

for (const seed of (process.env.WEFTNET_CHURN_SEEDS ?? '1').split(',').map(Number)) {
  test(`no call fails under scaling, rolling restarts and renewals behind one name (seed ${seed})`, async (t) => {
    const generations = [0, 1, 2].map((index) => {
      const root = selfSigned(`root-${index}`)
      return {
        ...identity(signed(`workers-${index}`, root, { extensions: 'subjectAltName=DNS:workers' })),
        ca: root.cert,
      }
    })
    t.deepEqual(await withName(t, churn, { seed, generations }), { failures: [], isBusy: true })
  })
}
