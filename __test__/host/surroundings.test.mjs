// Name servers, limits, mounts, proxies and variables that are not ours to choose.
import { execFileSync } from 'node:child_process'
import { once } from 'node:events'
import net from 'node:net'
import { dirname } from 'node:path'
import test from 'ava'
import { child, resultOf, root } from '../helpers/child.mjs'
import { freePort, manager, sleep } from '../helpers/fabric.mjs'
import { isolated, needingNamespaces } from '../helpers/namespaces.mjs'

const testInNamespaces = needingNamespaces(test)

/** The child gets a /mnt/hosts to edit, and a name server on its own loopback. */
const OWN_NAMES = `mount -t tmpfs names /mnt; echo nameserver 127.0.0.1 >/mnt/resolv.conf; touch /mnt/hosts
  for file in hosts resolv.conf; do mount --bind /mnt/$file /etc/$file; done`

testInNamespaces('retry outlasts a name that is missing, then points at silence, and then moves', async (t) => {
  const dial = async ({ listen, connect, sleep, tell }) => {
    const [{ writeFileSync }, net] = [await import('node:fs'), await import('node:net')]
    const dialled = connect('service:7000', { retry: true, timeoutMs: 60_000 })
    await sleep(300)
    const isCalled = new Promise((resolve) => net.createServer(resolve).listen(7000, '127.0.0.5'))
    writeFileSync('/mnt/hosts', '127.0.0.5 service\n')
    await isCalled
    await listen('127.0.0.6:7000')
    writeFileSync('/mnt/hosts', '127.0.0.6 service\n')
    await tell((await dialled).remoteAddress.host)
    process.exit()
  }
  t.is(await resultOf(t, dial, null, isolated(OWN_NAMES)), '127.0.0.6')
})

testInNamespaces('lookups that get no answer delay no other call', async (t) => {
  const dial = async ({ listen, connect, codeOf, tell }) => {
    const { writeFileSync } = await import('node:fs')
    writeFileSync('/mnt/resolv.conf', 'nameserver 127.0.0.1\noptions timeout:30\n')
    writeFileSync('/mnt/hosts', '127.0.0.1 known\n')
    const { createSocket } = await import('node:dgram')
    await new Promise((resolve) => createSocket('udp4').bind(53, '127.0.0.1', resolve))
    const stuck = Array.from({ length: 20 }, (_, index) =>
      codeOf(connect(`host${index}.test:7000`, { timeoutMs: 300 })),
    )
    const codes = new Set(await Promise.all(stuck))
    await listen('127.0.0.1:7000')
    await tell([...codes, await codeOf(connect('127.0.0.1:7000')), await codeOf(connect('known:7000'))])
    process.exit()
  }
  t.deepEqual(await resultOf(t, dial, null, isolated(OWN_NAMES)), ['ETIMEDOUT', 'resolved', 'resolved'])
})

test('with no thread to be had, calls settle, and work again once there is one', async (t) => {
  const dial = async ({ ConnectionManager, listen, connect, freePort, codeOf, tell }) => {
    const { address } = await listen(freePort)
    const { spawn } = await import('node:child_process')
    // The limit does not bind root. The shell that changes it is started while that can still be done.
    const user = process.getuid() === 0 ? { uid: 54_321, gid: 54_321 } : {}
    const script = `while read limit; do prlimit --pid ${process.pid} --nproc=$limit:; echo; done`
    const shell = spawn('sh', ['-c', script], { cwd: '/', ...user })
    if (user.uid) {
      process.setgid(user.gid)
      process.setuid(user.uid)
    }
    const limit = (count) =>
      new Promise((resolve) => shell.stdout.once('data', resolve) && shell.stdin.write(`${count}\n`))
    const attempts = () =>
      Promise.all([
        codeOf(connect(`localhost:${address.port}`)),
        codeOf((async () => new ConnectionManager().connect(address))()),
      ])
    await limit(1)
    const starved = await attempts()
    await limit(4096)
    await tell([starved, await attempts()])
    process.exit()
  }
  const [starved, later] = await resultOf(t, dial)
  t.deepEqual([starved[1], later], ['ENOMEM', ['resolved', 'resolved']])
})

const FEW_DESCRIPTORS = { prefix: ['prlimit', '--nofile=200'] }

test('running out of descriptors during the first load is EMFILE, and is not for good', async (t) => {
  const load = async ({ listen, freePort, codeOf, tell }) => {
    const { takeAllDescriptors } = await import('./__test__/helpers/descriptors.mjs')
    const giveBack = takeAllDescriptors()
    const first = await codeOf(listen(freePort))
    giveBack()
    await tell([first, await codeOf(listen(freePort))])
    process.exit()
  }
  t.deepEqual(await resultOf(t, load, null, FEW_DESCRIPTORS), ['EMFILE', 'resolved'])
})

test('a listener that is out of descriptors says so, and serves the caller once it has some', async (t) => {
  const serve = async ({ listen, freePort, tell }) => {
    const { takeAllDescriptors } = await import('./__test__/helpers/descriptors.mjs')
    const listener = await listen(freePort)
    const giveBack = takeAllDescriptors()
    listener.once('rejected', (error) => tell(error.code).then(giveBack))
    await tell(listener.address)
  }
  const server = child(t, serve, null, FEW_DESCRIPTORS)
  const dialled = manager(t).connect(await server.next(), { retry: true, timeoutMs: 60_000 })
  t.is(await server.next(), 'EMFILE')
  await t.notThrowsAsync(dialled)
})

testInNamespaces(
  'without /proc, a caller that stalls half way stops nobody, and no child inherits a socket',
  async (t) => {
    const serve = async ({ listen, connect, freePort, codeOf, tell }) => {
      const [net, { spawnSync }] = [await import('node:net'), await import('node:child_process')]
      const { address } = await listen(freePort)
      const halve = (near) => near.once('data', (request) => net.connect(address).write(request.subarray(0, 32)))
      await new Promise((resolve) => net.createServer(halve).listen(8000, '127.0.0.1', resolve))
      const outcomes = [await codeOf(connect('127.0.0.1:8000', { timeoutMs: 300 })), await codeOf(connect(address))]
      const { stdout } = spawnSync('sh', ['-c', 'umount -n /proc >&2 && ss -tanpH | grep -c grep'])
      await tell([...outcomes, `${stdout}`.trim()])
      process.exit()
    }
    // A Node that keeps its libraries beside itself, as conda-forge's does, would otherwise look for that folder in /proc.
    const withoutProc = isolated(`mount -t tmpfs none /proc; export LD_ORIGIN_PATH='${dirname(process.execPath)}'`)
    t.deepEqual(await resultOf(t, serve, null, withoutProc), ['ETIMEDOUT', 'resolved', '0'])
  },
)

for (const cut of [1, 32, 40]) {
  test(`a request and its answer that a proxy splits after ${cut} bytes still connect`, async (t) => {
    const owner = manager(t)
    const listener = await owner.listen(freePort)
    const split = async (from, to) => {
      const [first] = await once(
        from.on('error', () => {}),
        'data',
      )
      from.pause()
      to.write(first.subarray(0, cut))
      await sleep(150)
      to.write(first.subarray(cut))
      from.pipe(to)
    }
    const proxy = net.createServer((near) => {
      const far = net.connect(listener.address)
      split(near, far)
      split(far, near)
    })
    await once(proxy.listen(0, '127.0.0.1'), 'listening')
    t.teardown(() => proxy.close())
    const connection = await owner.connect(`127.0.0.1:${proxy.address().port}`)
    await connection.send('through')
    t.is(`${(await (await listener.accept()).receive()).data}`, 'through')
    await connection.close()
  })
}

test("with a site's FI_ variables it works, or the error and `weftnet info` name the variable", async (t) => {
  const echo = async ({ listen, connect, pattern, tell }) => {
    const attempt = async () => {
      const listener = await listen('127.0.0.1:0')
      ;(await connect(listener.address, { timeoutMs: 5000 })).send(pattern(3e6))
      return (await (await listener.accept()).receive()).data.equals(pattern(3e6))
    }
    await tell(await attempt().catch((error) => error.message))
    process.exit()
  }
  const settings =
    'PROVIDER=psm2 PROVIDER=^tcp PROVIDER=tcp;ofi_rxm TCP_IFACE=ib7 TCP_TX_SIZE=2 TCP_RX_SIZE=2 HOOK=noop'
  for (const [name, value] of settings.split(' ').map((setting) => `FI_${setting}`.split('='))) {
    const outcome = await resultOf(t, echo, null, { env: { [name]: value } })
    t.true(outcome === true || outcome.includes(name), `${name}=${value}: ${outcome}`)
  }
  const env = { ...process.env, FI_TCP_IFACE: 'ib7' }
  t.regex(`${execFileSync(process.execPath, [`${root}dist/cli/main.js`, 'info'], { env })}`, /FI_TCP_IFACE=ib7/)
})
