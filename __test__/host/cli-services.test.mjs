// The `weftnet` command, with servers and publishers.
import { once } from 'node:events'
import net from 'node:net'
import test from 'ava'
import { encode } from 'weftnet'
import { finish, start } from '../helpers/command.mjs'
import { publish, serve } from '../helpers/patterns.mjs'

async function run(t, line, { env, input } = {}) {
  const command = start(t, line, env)
  if (input !== undefined) command.stdin.end(input)
  const { code, stdout, stderr } = await finish(command)
  return { code, stdout: `${stdout}`, stderr }
}

const secret = 'a secret of the tests'
const withSecret = { env: { WEFTNET_SECRET: secret } }

test('probe exits 0 for a ready server or a publisher, and 1 otherwise', async (t) => {
  const [server, publisher] = [await serve(t, {}, { secret }), await publish(t, { secret })]
  for (const { address } of [server, publisher]) {
    t.deepEqual(await run(t, `probe ${address}`, withSecret), { code: 0, stdout: 'ready\n', stderr: '' })
    t.like(await run(t, `probe ${address}`), { code: 1, stdout: '' })
  }
  server.setReady(false)
  const unready = await run(t, `probe ${server.address}`, withSecret)
  t.deepEqual([unready.code, /not ready/.test(unready.stderr)], [1, true])
  await server.close()
  t.like(await run(t, `probe ${server.address}`, withSecret), { code: 1 })
})

test('probe, info and call give up at their --timeout', async (t) => {
  const silent = net.createServer((socket) => socket.on('error', () => {}).unref()).listen(0, '127.0.0.1')
  t.teardown(() => silent.close())
  await once(silent, 'listening')
  const at = `127.0.0.1:${silent.address().port}`
  const server = await serve(t, { hang: () => new Promise(() => {}) })
  const lines = [
    `probe ${at}`,
    `info ${at}`,
    `call ${at} m`,
    `call ${server.address} hang`,
    `call ${server.address} hang -`,
  ]
  for (const { code, stderr } of await Promise.all(lines.map((line) => run(t, `${line} --timeout 900ms`))))
    t.deepEqual([code, /ETIMEDOUT/.test(stderr)], [1, true], stderr)
})

test('info lists a server’s methods or a publisher’s retained topics, to those who have the secret', async (t) => {
  const [server, publisher] = [await serve(t, { add() {}, 'x\x1b[2J'() {} }, { secret }), await publish(t, { secret })]
  await publisher.publish('config', 'abc', { retain: true })
  await publisher.publish(2n ** 63n, '', { retain: true })
  await publisher.publish('passing', '')
  const [methods, topics, json, stranger] = await Promise.all([
    run(t, `info ${server.address}`, withSecret),
    run(t, `info ${publisher.address}`, withSecret),
    run(t, `info ${server.address} --json`, withSecret),
    run(t, `info ${publisher.address}`),
  ])
  t.like(methods, { code: 0, stdout: 'add\nx\\x1b[2J\n' })
  t.like(topics, { code: 0, stdout: 'config\t3 B\n9223372036854775808\t0 B\n' })
  t.deepEqual(JSON.parse(json.stdout), { kind: 'server', ready: true, methods: ['add', 'x\x1b[2J'] })
  t.deepEqual([stranger.code, stranger.stdout, /ERR_AUTH/.test(stranger.stderr)], [1, '', true])
})

test('call takes headers, metadata, a deadline and a request on standard input', async (t) => {
  const echo = (request, { headers, peerMetadata, timeLeftMs }) => [
    request,
    headers,
    `${peerMetadata}`,
    timeLeftMs() < 60_000,
  ]
  const { address } = await serve(t, { echo })
  const flags = '--header a=1 --header token=x=y --header empty= --metadata me --timeout 1m'
  const { stdout } = await run(t, `call ${address} echo - ${flags}`, { input: '\ufeff{"é": 1}\r\n' })
  t.deepEqual(JSON.parse(stdout), [{ é: 1 }, { a: '1', token: 'x=y', empty: '' }, 'me', true])
  const MISTAKES = [
    ['--header token:hidden', /^(?!.*hidden).*NAME=VALUE/],
    ['--header a=1 --header a=2', /more than once/],
    ['--timeout soon', /--timeout must be/],
    ['-', /not JSON/, '{'],
    ['-', /not UTF-8/, Buffer.from('\ufeff1', 'utf16le')],
    ['-', /is empty/, ''],
  ]
  const check = async ([words, expected, input]) => {
    const { code, stderr } = await run(t, `call ${address} echo ${words}`, { input })
    t.deepEqual([code, expected.test(stderr)], [2, true], stderr)
  }
  await Promise.all(MISTAKES.map(check))
})

test('sub stops at --count, decodes values, and sums up large messages', async (t) => {
  const publisher = await publish(t)
  const messages = [
    encode({ run: 7n, hot: new Set([3]) }),
    'text',
    encode({ pixels: new Uint16Array(5000) }),
    'x'.repeat(2000),
    'fifth',
  ]
  for (const [index, data] of messages.entries()) await publisher.publish(`t${index}`, data, { retain: true })
  const linesOf = async (flags) =>
    (await run(t, `sub ${publisher.address} * --count 4${flags}`)).stdout.trimEnd().split('\n')
  const [decoded, raw, json] = await Promise.all([' --decode', '', ' --decode --json'].map(linesOf))
  t.deepEqual(decoded, [
    't0\t{"run":7,"hot":[3]}',
    't1\ttext',
    `t2\t{ pixels: Uint16Array(5000) [ 0, 0, 0, 0, ... 4996 more items ] } (${messages[2].length} bytes)`,
    `t3\t${'x'.repeat(64)}... (2000 bytes)`,
  ])
  t.regex(raw[2], /^t2\t0x[\da-f]{64}\.\.\. \(\d+ bytes\)$/)
  t.deepEqual([JSON.parse(json[2]).value.pixels.length, JSON.parse(json[3]).text.length], [5000, 2000])
})
