import { spawnSync } from 'node:child_process'
import { once } from 'node:events'
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import test from 'ava'
import { root } from '../helpers/child.mjs'
import { finish, listening, start } from '../helpers/command.mjs'
import { MiB, manager, pattern } from '../helpers/fabric.mjs'
import { publish, serve } from '../helpers/patterns.mjs'

test('help, version, and status 2 for a wrong command line', async (t) => {
  t.regex(`${(await finish(start(t, '--help'))).stdout}`, /^Usage:/)
  t.is(
    `${(await finish(start(t, '--version'))).stdout}`.trim(),
    JSON.parse(readFileSync(`${root}package.json`)).version,
  )
  for (const [line, message] of [
    ['dance\x1b[2J', /unknown command dance\\x1b/],
    ['cat', /needs an address/],
    ['cat nowhere', /host:port/],
    ['perf a:1 --size big', /--size/],
    ['info extra', /host:port/],
    ['cat a:1 README.md', /use `< README.md`/],
    ['cat a:1 --secret-file /dev/null', /secret in \/dev\/null is empty/],
    ['info --colour', /--colour/],
    ['info --devices lo', /info takes no --devices/],
    ['cat a:1 --size 1M', /cat takes no --size, which is for perf$/m],
    ['perf --listen a:1 --seconds 1', /perf --listen takes no --seconds, which is for the end that dials/],
    ['sub --listen a:1 news', /sub takes no --listen/],
    ['cat a:1 --ca one --ca two', /--ca is given more than once/],
    ['cat --listen a:1 --ca=', /--ca is empty: is a shell variable not set/],
    ['cat --listen a:1 --ca /dev/null', /--ca \/dev\/null is empty/],
    ['cat a:1 --secret-file /dev/zero', /longer than 4 MiB/],
  ]) {
    const { code, stderr } = await finish(start(t, line))
    t.is(code, 2)
    t.regex(stderr, message)
  }
})

test('cat refuses a directory as its input', (t) => {
  const { status, stderr } = spawnSync('sh', ['-c', `"${process.execPath}" dist/cli/main.js cat 127.0.0.1:1 < docs`], {
    cwd: root,
  })
  t.is(status, 2)
  t.regex(`${stderr}`, /is a directory/)
})

test('input that a command does not read is not dropped in silence', async (t) => {
  const inShell = (line) =>
    spawnSync('sh', ['-c', `echo 1 | "${process.execPath}" dist/cli/main.js ${line}`], { cwd: root, timeout: 60_000 })
  const { status, stderr } = inShell('cat --listen 127.0.0.1:0')
  t.regex(`${status} ${stderr}`, /^2 .*cat --listen only receives/s)
  t.regex(`${inShell('call 127.0.0.1:1 add').stderr}`, /standard input is not read/)
})

test('a command that dials the wrong kind of listener fails at once, and sends it nothing', async (t) => {
  const plain = await manager(t).listen('127.0.0.1:0')
  plain.on('connection', (peer) => peer.on('message', () => t.fail()).on('close', () => {}))
  const [server, publisher] = [await serve(t, {}), await publish(t)]
  for (const [line, message] of [
    [`perf ${plain.address}`, /another program, not `weftnet perf --listen`/],
    [`cat ${plain.address}`, /another program, not `weftnet cat --listen`/],
    [`check ${plain.address}`, /another program, not `weftnet check --listen`/],
    [`perf ${server.address}`, /RpcServer/],
    [`call ${publisher.address} add`, /Publisher/],
    [`sub ${plain.address} news`, /plain/],
  ]) {
    const command = start(t, line)
    command.stdin.end('private')
    const { code, stdout, stderr } = await finish(command)
    t.is(code, 1, line)
    t.regex(stdout + stderr, message)
  }
})

test('a secret in the environment that is empty or not text is refused', async (t) => {
  for (const WEFTNET_SECRET of ['', 'a\ufffd']) {
    const { code, stderr } = await finish(start(t, 'cat --listen 127.0.0.1:0', { WEFTNET_SECRET }))
    t.regex(`${code} ${stderr}`, /^2 .*\$WEFTNET_SECRET is (empty|not UTF-8)/)
  }
})

test('info says what there is, and why verbs is not', async (t) => {
  const info = JSON.parse((await finish(start(t, 'info --json'))).stdout)
  t.is(
    info.verbsUnavailable === null,
    info.providers.some(({ provider }) => provider === 'verbs'),
  )
  t.regex(`${(await finish(start(t, 'info'))).stdout}`, /^libfabric \d.*tcp .*locked memory: .*verbs is/s)
  t.is(info.shmUnavailable, null)
})

test('cat carries bytes, behind a secret from a file or the environment', async (t) => {
  const folder = mkdtempSync(`${tmpdir()}/weftnet-`)
  t.teardown(() => rmSync(folder, { recursive: true }))
  writeFileSync(`${folder}/secret`, 'sésame\r\n')
  const [receiver, address] = await listening(t, `cat --secret-file ${folder}/secret`)
  const received = finish(receiver)
  t.like(await finish(start(t, `cat ${address}`, { WEFTNET_SECRET: 'guess' })), { code: 1 })
  t.regex((await finish(start(t, `perf ${address}`, { WEFTNET_SECRET: 'sésame' }))).stderr, /ERR_REJECTED/)
  const sender = start(t, `cat ${address}`, { WEFTNET_SECRET: 'sésame' })
  sender.stdin.end(pattern(20 * MiB))
  t.like(await finish(sender), { code: 0, stderr: '' })
  t.true((await received).stdout.equals(pattern(20 * MiB)))
  t.is((await received).code, 0)
})

test('a secret file with something unseen in it is told what that is', async (t) => {
  const folder = mkdtempSync(`${tmpdir()}/weftnet-`)
  t.teardown(() => rmSync(folder, { recursive: true }))
  const [, address] = await listening(t, 'cat', { WEFTNET_SECRET: 'key' })
  const hints = { 'key\n\n': /ends in a space or a blank/, 'key \n': /ends in a space/, '\ufeffkey': /byte order mark/ }
  for (const [content, hint] of Object.entries(hints)) {
    writeFileSync(`${folder}/secret`, content)
    t.regex((await finish(start(t, `cat --secret-file ${folder}/secret ${address}`))).stderr, hint)
  }
  t.regex((await finish(start(t, `cat --secret-file ${folder} ${address}`))).stderr, /--secret-file .* is a directory/)
})

test('a cut transfer fails at whichever end is left', async (t) => {
  for (const [cut, signal] of [
    ['sender', 'SIGKILL'],
    ['sender', 'SIGINT'],
    ['receiver', 'SIGKILL'],
    ['receiver', 'SIGINT'],
    ['output'],
  ]) {
    const [receiver, address] = await listening(t, 'cat')
    const sender = start(t, `cat ${address}`)
    sender.stdin.write('part')
    await once(receiver.stdout, 'readable')
    const ends = { sender: finish(sender), receiver: once(receiver, 'exit').then(([code]) => ({ code })) }
    if (cut === 'output') receiver.stdout.destroy().on('close', () => sender.stdin.end('rest'))
    else ({ sender, receiver })[cut].kill(signal)
    for (const [end, outcome] of Object.entries(ends))
      t.is((await outcome).code, end === cut ? null : 1, `${cut}: ${end}`)
  }
})

test('perf measures latency and bandwidth', async (t) => {
  for (const size of ['100', '1MiB']) {
    const [server, address] = await listening(t, 'perf --once')
    const served = finish(server)
    const { latency, bandwidth, transport } = JSON.parse(
      (await finish(start(t, `perf ${address} --json --seconds 0.2 --size ${size}`))).stdout,
    )
    t.true(latency.minUs <= latency.p50Us && latency.p50Us <= latency.maxUs && bandwidth.messages > 0)
    t.is(transport, 'shm')
    t.deepEqual([bandwidth.size, (await served).code], [size === '100' ? 100 : MiB, 0])
  }
})

test('call prints a reply or a stream as JSON, and names what went wrong', async (t) => {
  const { address } = await serve(t, {
    echo: (value) => [value, typeof value?.id],
    exotic: () => ({ text: '\x1b\x9b', bytes: Buffer.of(1), ids: BigUint64Array.of(2n ** 64n - 1n), at: new Date(0) }),
    fail: () => Promise.reject(new Error('no\x1b[2J')),
    collections: () => [new Map([[1, new Set([2n])]]), new ArrayBuffer(1)],
    diverged: () => [Number.NaN, Float32Array.of(-Infinity, 1)],
    refuse: () => Promise.reject({ why: '\x1b' }),
    async *count() {
      yield* [1, 2]
    },
  })
  const request = '{"id":18446744073709551615,"x":-1.5e3,"s":"12345678901234567890"}'
  for (const [line, code, stdout, stderr] of [
    [`echo ${request}`, 0, `[${request.replace('1.5e3', 1500)},"bigint"]\n`, /^$/],
    ['echo', 0, '[null,"undefined"]\n', /^$/],
    [
      'exotic',
      0,
      '{"text":"\\u001b\\u009b","bytes":[1],"ids":[18446744073709551615],"at":"1970-01-01T00:00:00.000Z"}\n',
      /^$/,
    ],
    ['collections', 0, '[[[1,[2]]],[0]]\n', /^$/],
    ['diverged', 0, '["NaN",["-Infinity",1]]\n', /^$/],
    ['echo -5', 2, '', /put -- before a negative number/],
    ['echo -- -5', 0, '[-5,"undefined"]\n', /^$/],
    ['refuse', 1, '', /with the details \{"why":"\\u001b"\}/],
    ['count --stream', 0, '1\n2\n', /^$/],
    ['count', 1, '', /add --stream/],
    ['fail', 1, '', /threw Error: no\\x1b.*ERR_REMOTE/],
    ['absent', 1, '', /does not exist/],
    ['echo {a:1}', 2, '', /not JSON.*Quote it/],
    ['echo {"a": 1}', 2, '', /left over/],
  ]) {
    const result = await finish(start(t, `call ${address} ${line}`))
    t.deepEqual([result.code, `${result.stdout}`], [code, stdout], line)
    t.regex(result.stderr, stderr)
  }
})

test('sub prints a feed as text or JSON until it ends', async (t) => {
  const publisher = await publish(t)
  const commands = ['', ' --json --wait'].map((flags) => start(t, `sub ${publisher.address} log.* 0x2a${flags}`))
  await Promise.all(commands.map(({ stderr }) => once(stderr, 'readable')))
  const results = Promise.all(commands.map(finish))
  await publisher.publish('log.\x1b', 'two\nlines')
  await publisher.publish('other', 'unwanted')
  await publisher.publish(42n, Buffer.of(0xff, 0))
  await publisher.close({ end: true })
  t.deepEqual(
    (await results).map(({ code, stdout }) => [code, `${stdout}`]),
    [
      [0, 'log.\\x1b\ttwo\\x0alines\n42\t0xff00\n'],
      [0, '{"topic":"log.\\u001b","text":"two\\nlines"}\n{"topic":42,"base64":"/wA="}\n'],
    ],
  )
})
