// The flags, and which command takes which. A flag that would do nothing is an error.
import { parseArgs } from 'node:util'
import { UsageError } from './connecting'

const text = { type: 'string' } as const
const flag = { type: 'boolean' } as const
const OPTIONS = {
  listen: flag,
  once: flag,
  json: flag,
  retry: flag,
  stream: flag,
  wait: flag,
  size: text,
  seconds: text,
  devices: text,
  'secret-file': text,
  tls: flag,
  cert: text,
  key: text,
  ca: text,
  servername: text,
  help: { ...flag, short: 'h' },
  version: { ...flag, short: 'v' },
} as const

type Name = keyof typeof OPTIONS
export type Flags = { [Key in Name]?: (typeof OPTIONS)[Key]['type'] extends 'string' ? string : boolean }

const CONNECTING: Name[] = ['devices', 'secret-file', 'tls', 'cert', 'key', 'ca']
const LISTENING: Name[] = [...CONNECTING, 'listen', 'once']
const DIALLING: Name[] = [...CONNECTING, 'retry', 'servername']
/** `cat --listen` always serves once and `call` always prints JSON, so asking them for that is no mistake. */
const TAKEN = new Map<string, Name[]>([
  ['info', ['json']],
  ['check', [...DIALLING, 'json', 'seconds']],
  ['check --listen', LISTENING],
  ['perf', [...DIALLING, 'json', 'seconds', 'size']],
  ['perf --listen', LISTENING],
  ['cat', DIALLING],
  ['cat --listen', LISTENING],
  ['call', [...DIALLING, 'json', 'stream']],
  ['sub', [...DIALLING, 'json', 'wait']],
])

function parse() {
  try {
    return parseArgs({ options: OPTIONS, allowPositionals: true, tokens: true })
  } catch (error) {
    throw new UsageError((error as Error).message.replace(/\. To specify.*/s, ''))
  }
}

export function parseCommandLine(): { flags: Flags; words: string[] } {
  const { values, positionals, tokens } = parse()
  for (const token of tokens) {
    if (token.kind !== 'option' || token.value === undefined) continue
    if (token.value === '') throw new UsageError(`--${token.name} is empty: is a shell variable not set?`)
    if (token.value !== values[token.name])
      throw new UsageError(`--${token.name} is given more than once, and takes one value`)
  }
  return { flags: values, words: positionals }
}

/** Refuses an unknown command, and any flag that the command would ignore. */
export function checkFlags(command: string | undefined, flags: Flags): void {
  if (!command) throw new UsageError('name a command')
  const form = flags.listen && TAKEN.has(`${command} --listen`) ? `${command} --listen` : command
  const taken = TAKEN.get(form)
  if (!taken || command.includes(' ')) throw new UsageError(`unknown command ${command}`)
  const ignored = (Object.keys(flags) as Name[]).find((name) => !taken.includes(name))
  if (!ignored) return
  const takers = [...TAKEN].filter(([, names]) => names.includes(ignored)).map(([taker]) => taker)
  const dialling = flags.listen && TAKEN.get(command)?.includes(ignored)
  throw new UsageError(
    `${form} takes no --${ignored}, which is for ${dialling ? 'the end that dials' : takers.join(', ')}`,
  )
}

export function sizeOf(given: string): number {
  const [, digits, unit = ''] = /^(\d+)\s*([kmg])?(?:i?b)?$/i.exec(given.trim()) ?? []
  const size = Number(digits) * 1024 ** (unit === '' ? 0 : 'kmg'.indexOf(unit.toLowerCase()) + 1)
  if (size >= 1 && size <= 64 << 20) return size
  throw new UsageError(`--size must be from 1 to 64M, not ${given}`)
}

export function secondsOf(given: string): number {
  if (Number(given) > 0 && Number.isFinite(Number(given))) return Number(given)
  throw new UsageError(`--seconds must be a positive number, not ${given}`)
}
