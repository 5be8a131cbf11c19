// `weftnet info` and `weftnet check`, as someone who has the hardware would run them.
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import test from 'ava'
import { finish, listening, start } from '../helpers/command.mjs'
import { onStrictFabric } from '../helpers/connectionless.mjs'

const outputOf = async (...command) => `${(await finish(start(...command))).stdout}`

test('info lists the connectionless providers, and says why one is not usable', async (t) => {
  const info = await outputOf(t, 'info', onStrictFabric('cxi', { DEVICES: 2 }).env)
  t.regex(info, /^cxi is available on cxi0, cxi1: ends that name no provider move onto it$/m)
  t.regex(info, /^udp;ofi_rxd is available on .*lo.*: it is used when it is named$/m)
  t.regex(info, /^efa is unavailable: (this libfabric does not have it|it finds no device)/m)
  const { connectionless } = JSON.parse(await outputOf(t, 'info --json', onStrictFabric('efa', { DEVICES: 0 }).env))
  t.like(connectionless[0], { provider: 'efa', isAutomatic: true, devices: [] })
  t.regex(connectionless[0].whyUnusable, /finds no device.*EFA interface/)
})

test('info tells a provider that is absent or left out from one that finds no device', async (t) => {
  // Debian's libfabric has efa and verbs, and lists neither without a device.
  const onSystem = (FI_PROVIDER) => outputOf(t, 'info', { WEFTNET_LIBFABRIC: '', FI_PROVIDER })
  const [plain, filtered] = await Promise.all([onSystem(undefined), onSystem('udp')])
  t.notRegex(plain, /^(efa|verbs) .*does not have it/m)
  t.regex(plain, /^cxi is unavailable: this libfabric does not have it/m)
  for (const provider of ['tcp', 'verbs', 'efa'])
    t.regex(filtered, new RegExp(`^${provider} is unavailable: FI_PROVIDER=udp leaves it out`, 'm'))

  const plugIns = mkdtempSync(`${tmpdir()}/weftnet-`)
  t.teardown(() => rmSync(plugIns, { recursive: true }))
  writeFileSync(`${plugIns}/libcxi-fi.so`, '')
  t.regex(await outputOf(t, 'info', { FI_PROVIDER_PATH: plugIns }), /^cxi is unavailable: it finds no device/m)
})

test('check runs every path both ways, and reports as JSON', async (t) => {
  const { env } = onStrictFabric('efa', { DEVICES: 3 })
  const [listener, address] = await listening(t, 'check --once', env)
  const [served, checked] = await Promise.all([
    finish(listener),
    finish(start(t, `check efa://${address} --json --seconds 0.5 --devices efa0,efa2`, env)),
  ])
  const report = JSON.parse(checked.stdout)
  t.deepEqual([report.failures, checked.code, served.code], [[], 0, 0])
  t.like(report, { hasPassed: true, transport: 'efa', rails: [{ up: true }, { up: true }] })
  t.like(report.listener, { node: process.version, connectionless: [{ devices: ['efa0', 'efa1', 'efa2'] }] })
  t.is(report.runs.filter(({ bytes, seconds }) => bytes > 0 && seconds > 0).length, 20)
})

test('check names each path that a faulty fabric spoils, and goes on to the rest', async (t) => {
  const { env } = onStrictFabric('cxi', { EARLY: 1 })
  const [, address] = await listening(t, 'check', env)
  const { stdout, code } = await finish(start(t, `check cxi://${address} --seconds 0.5`, env))
  t.is(code, 1)
  t.regex(`${stdout}`, /^dialler: weftnet .*^listener: weftnet .*^over cxi, on 1 rail:/ms)
  // Which of the paths that write are spoiled in so short a run is a matter of timing.
  t.regex(`${stdout}`, /(Region to Region|remote writes of 1 MiB) +from the \w+ +FAILED .*: number \d+ (is|was) wrong/)
  t.regex(`${stdout}`, /remote reads of 1 MiB +from the listener +ok /)
})

test('check reports a peer that is not there, beside what this host has', async (t) => {
  const { stdout, code } = await finish(start(t, 'check 127.0.0.1:1 --json'))
  t.like([code, JSON.parse(stdout)], [1, { hasPassed: false, runs: [], dialler: { node: process.version } }])
  t.regex(JSON.parse(stdout).failures[0], /ECONNREFUSED/)
  t.is((await finish(start(t, 'check nowhere'))).code, 2)
})
