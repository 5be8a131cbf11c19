// Checks the options of managers, listeners and connections, and gives them the shape that the addon takes.
import { types } from 'node:util'
import type { ConnectionSettings, DialSettings, ListenSettings, ManagerSettings, TlsSettings } from '../binding'
import {
  amount,
  callback,
  deadlineAmong,
  flag,
  integer,
  MANAGER,
  optional,
  optionsOf,
  refuseUnknown,
  text,
  wrongType,
} from '../common/checks'
import { typeError } from '../common/errors'
import { IS_NODE } from '../common/runtime'
import type { PoolSize } from '../common/types'

/** On Bun and Deno a peer wakes through two threads. That outlasts the usual spin, so two ends that slept once would go on sleeping. */
const DEFAULT_SPIN = IS_NODE ? undefined : 1000

const CONNECTION = [
  'protocol',
  'sendBuffers',
  'receiveBuffers',
  'receiveWindowBytes',
  'maxMessageSize',
  'peerTimeoutMs',
  'resumeTimeoutMs',
  'secret',
  'tls',
  'metadata',
  'keepRegionsOpen',
]
const DIAL = ['timeoutMs', 'signal', 'retry', 'localHost']
const LISTEN = ['maxConnections', 'admit']

const warned = new Set<string>()

/** It is only a warning, since one object may serve both `listen` and `connect`. Each is given once. */
function warnOfIgnored(options: Record<string, unknown>, call: string, ignored: string[]): void {
  for (const warning of ignored
    .filter((name) => options[name] !== undefined)
    .map((name) => `${call} ignores \`${name}\``)) {
    if (!warned.has(warning)) process.emitWarning(warning, 'WeftWarning')
    warned.add(warning)
  }
}

/** The copy has memory of its own. `Buffer.from` would put it in Node's shared pool, where any other Buffer can show it. */
function bytes(name: string, value: unknown): Buffer {
  if (typeof value === 'string' || types.isUint8Array(value)) return Buffer.alloc(Buffer.byteLength(value), value)
  // The value may be a secret, so it is not shown.
  throw typeError(`${name} must be a string or a Uint8Array, not ${value === null ? 'null' : typeof value}`)
}

/** A secret, certificate or key. Only `false` or a missing key means none, so a value that failed to load lets nobody in. */
function credential(options: Record<string, unknown>, key: string, name = key): Buffer | undefined {
  const value = options[key]
  if (value === false || !(key in options)) return undefined
  const given = value === undefined || value === null ? undefined : bytes(name, value)
  if (given?.length) return given
  throw typeError(
    `${name} is ${given ? 'empty' : value}: is an environment variable not set, or a file empty? For no ${name}, give false or leave the key out`,
  )
}

function poolSize(name: string, value: unknown): PoolSize {
  const { count, size } = optionsOf(value, name)
  return { count: integer(`${name}.count`, count), size: integer(`${name}.size`, size) }
}

function buffers(name: string, value: unknown): PoolSize | boolean {
  if (value === 'shared' || value === false) return value === 'shared'
  if (typeof value === 'object') return poolSize(name, value)
  throw wrongType(name, "{ count, size }, 'shared' or false", value)
}

function isRecord(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && !Array.isArray(value) && !ArrayBuffer.isView(value)
}

function withWholeIdentity(parts: Omit<TlsSettings, 'usesCertificates'>): TlsSettings {
  if (!parts.cert !== !parts.key) throw typeError('tls.cert and tls.key must be given together')
  return { usesCertificates: true, ...parts }
}

function tls(name: string, value: unknown): TlsSettings | undefined {
  if (typeof value === 'boolean') return value ? { usesCertificates: false } : undefined
  // A key or a secret may have been put here by mistake, so the value is not shown.
  if (!isRecord(value)) throw typeError(`${name} must be true, or an object with cert, key, ca or servername`)
  const options = optionsOf(value)
  refuseUnknown(options, ['cert', 'key', 'ca', 'servername'])
  const [cert, key, ca] = ['cert', 'key', 'ca'].map((part) => credential(options, part, `${name}.${part}`))
  const servername = optional(options, 'servername', (_, given) => text(`${name}.servername`, given))
  return withWholeIdentity({ cert, key, ca, servername })
}

/** For `setSecureContext`: the parts that are given, and those in use for the rest. */
export function renewedParts(inUse: TlsSettings | undefined, value: unknown): TlsSettings {
  // A key may have been put here by mistake, so the value is not shown.
  if (!isRecord(value)) throw typeError('tls must be an object with cert, key or ca')
  refuseUnknown(value, ['cert', 'key', 'ca', 'servername'])
  const [cert, key, ca] = (['cert', 'key', 'ca'] as const).map((part) => {
    if (value[part] === false && inUse?.[part]) throw typeError(`tls.${part} can be renewed, but not taken away`)
    return credential(value, part, `tls.${part}`)
  })
  if (!cert && !key && !ca) throw typeError('tls must have cert, key or ca')
  const servername = optional(value, 'servername', text) ?? inUse?.servername
  return withWholeIdentity({ cert: cert ?? inUse?.cert, key: key ?? inUse?.key, ca: ca ?? inUse?.ca, servername })
}

function names(name: string, value: unknown): string[] {
  if (!Array.isArray(value)) throw wrongType(name, 'an array of names', value)
  return Array.from(value, (item, index) => text(`${name}[${index}]`, item))
}

export function managerSettings(value: unknown): ManagerSettings {
  const options = optionsOf(value)
  refuseUnknown(options, MANAGER)
  return {
    provider: optional(options, 'provider', text),
    devices: optional(options, 'devices', names),
    spinMicroseconds: optional(options, 'spinMicroseconds', amount) ?? DEFAULT_SPIN,
    sharedSendBuffers: optional(options, 'sharedSendBuffers', poolSize),
    sharedReceiveBuffers: optional(options, 'sharedReceiveBuffers', poolSize),
    registrationCacheBytes: optional(options, 'registrationCacheBytes', amount),
  }
}

/** `others` names further options, which the caller checks. */
export function connectionSettings(value: unknown, others: string[] = []): ConnectionSettings {
  const options = optionsOf(value)
  // Neither shows what it holds as keys, so a `secret` in one would be missed.
  if (types.isPromise(options)) throw typeError('options must be an object, not a Promise: is an `await` missing?')
  if (types.isMap(options)) throw typeError('options must be a plain object, not a Map')
  refuseUnknown(options, [...CONNECTION, ...DIAL, ...LISTEN, ...others])
  const { protocol = 'messages' } = options
  if (protocol !== 'messages' && protocol !== 'raw') throw wrongType('protocol', "'messages' or 'raw'", protocol)
  return {
    isRaw: protocol === 'raw',
    sendBuffers: optional(options, 'sendBuffers', buffers),
    receiveBuffers: optional(options, 'receiveBuffers', buffers),
    receiveWindowBytes: optional(options, 'receiveWindowBytes', integer),
    maxMessageSize: optional(options, 'maxMessageSize', integer),
    peerTimeoutMs: optional(options, 'peerTimeoutMs', amount),
    resumeTimeoutMs: optional(options, 'resumeTimeoutMs', amount),
    secret: credential(options, 'secret'),
    tls: optional(options, 'tls', tls),
    metadata: optional(options, 'metadata', bytes),
    keepRegionsOpen: optional(options, 'keepRegionsOpen', flag),
  }
}

export function dialSettings(value: unknown): DialSettings {
  const options = optionsOf(value)
  warnOfIgnored(options, '`connect`', LISTEN)
  return {
    timeoutMs: deadlineAmong(value).timeoutMs,
    retry: optional(options, 'retry', flag),
    localHost: optional(options, 'localHost', text),
  }
}

export function listenSettings(value: unknown, isMesh: boolean): ListenSettings {
  const options = optionsOf(value)
  callback('admit', options.admit)
  warnOfIgnored(options, isMesh ? '`Mesh.listen`' : '`listen`', DIAL)
  const limit = (name: string, most: unknown) => (most === Infinity ? most : integer(name, most))
  return {
    maxConnections: optional(options, 'maxConnections', limit),
    asksToAdmit: options.admit !== undefined,
    isMesh,
  }
}
