#!/usr/bin/env node
// The `weftnet` command.
import { existsSync } from 'node:fs'
import { printable } from '../common/printable'
import { ConnectionManager } from '../index'
import { call } from './call'
import { cat } from './cat'
import { check } from './check'
import { type PeerOptions, UsageError, withFlagNames } from './connecting'
import { secretOf, tlsOf } from './credentials'
import { checkFlags, parseCommandLine, secondsOf, sizeOf } from './flags'
import { info } from './info'
import { perf } from './perf'
import { sub } from './sub'

const HELP = `Usage:
  weftnet info [--json]                   the libfabric in use, its providers, and why any is not usable
  weftnet check --listen ADDRESS [--once] answer self-tests
  weftnet check ADDRESS [--json]          run every data path to a listener with checked contents, and report
  weftnet perf --listen ADDRESS [--once]  answer measurements
  weftnet perf ADDRESS [--json]           measure latency and bandwidth to a listener
  weftnet cat --listen ADDRESS            write one caller's bytes to standard output; it sends nothing
  weftnet cat ADDRESS                     send standard input
  weftnet call ADDRESS METHOD [JSON]      call an RpcServer's method, and print the reply as JSON
  weftnet sub ADDRESS TOPIC... [--json]   print a Publisher's messages until its feed ends

ADDRESS is host:port, or PROVIDER://host:port with tcp, verbs, shm, efa, cxi or any other that info lists. Quote one with a ;
check, perf and cat take several, as rails.
TOPIC is a name, a 64-bit id such as 42 or 0x2a, or a prefix such as 'hits.*'.

Options:
  --size BYTES        perf: the message size for bandwidth, such as 64, 4K or 1M (default 1M)
  --seconds N         perf: how long to measure bandwidth (default 5). check: how long in all (default 60)
  --stream            call: the method streams; print each item on a line
  --wait              sub: slow the publisher down rather than miss messages
  --devices NAME,...  use only these devices, named as info lists them
  --retry             keep dialling for 10 s until the listener is there
  --secret-file PATH  the secret that both ends must hold; the default is $WEFTNET_SECRET
  --tls               encrypt, with the secret vouching for the keys
  --cert PATH         encrypt, with this PEM certificate or chain; a listener needs one
  --key PATH          its private key
  --ca PATH           encrypt, and trust the peers that this has signed; a listener then demands a certificate
  --servername NAME   the name that the listener's certificate must have, if not the host that is dialled
  -h, --help          this text
  -v, --version       weftnet's version

Exit status: 0 on success, 1 if it failed or was cut short, 2 if the command line is wrong.
`

async function main(): Promise<void> {
  const { flags, words } = parseCommandLine()
  const [command, ...addresses] = words
  if (flags.help || command === 'help') return void process.stdout.write(HELP)
  if (flags.version) return console.log(require('../../package.json').version)
  checkFlags(command, flags)
  const [asJson, once] = [flags.json === true, flags.once === true]
  if (command === 'info' && addresses.length > 0) throw new UsageError(`info takes no argument, not ${addresses[0]}`)
  if (command === 'info') return info(asJson)
  if (addresses.length === 0) throw new UsageError(`${command} needs an address`)
  const operands = command === 'call' || command === 'sub' ? addresses.splice(1) : []
  const path = addresses.find((address) => command === 'cat' && !address.includes(':') && existsSync(address))
  if (path) throw new UsageError(`cat names no file: use \`${flags.listen ? '>' : '<'} ${path}\``)
  const peerOptions: PeerOptions = {
    addresses,
    secret: secretOf(flags),
    tls: tlsOf(flags),
    listens: flags.listen === true,
    retries: flags.retry === true,
    manager: new ConnectionManager({ devices: flags.devices?.split(',').map((name) => name.trim()) }),
  }
  if (command === 'call') return call(peerOptions, operands, flags.stream === true)
  if (command === 'sub') return sub(peerOptions, operands, { json: asJson, wait: flags.wait === true })
  if (command === 'cat') return cat(peerOptions)
  if (command === 'check') return check(peerOptions, { seconds: secondsOf(flags.seconds ?? '60'), asJson, once })
  return perf(peerOptions, { size: sizeOf(flags.size ?? '1M'), seconds: secondsOf(flags.seconds ?? '5'), asJson, once })
}

main().catch((error: Error) => {
  const isUsage = error instanceof UsageError || error instanceof TypeError || error instanceof RangeError
  const { code } = error as { code?: string }
  const message = code === 'EPIPE' ? 'standard output was closed before everything had been written' : error.message
  const suffix = isUsage ? '\nTry `weftnet --help`.' : code && !message.includes(code) ? ` (${code})` : ''
  console.error(`weftnet: ${printable(withFlagNames(message))}${suffix}`)
  process.exit(isUsage ? 2 : 1)
})
