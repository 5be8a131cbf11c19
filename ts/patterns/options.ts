// The options that both patterns share with connections.
import { ConnectionManager } from '../api/manager'
import type { ManagerState } from '../api/manager-state'
import { connectionSettings } from '../api/settings'
import type { AddressParts, ConnectionSettings } from '../binding'
import { MAX_PAYLOAD_BYTES } from '../channels/wire'
import { integer, optionsOf } from '../common/checks'
import { typeError } from '../common/errors'
import type { AddressLike } from '../common/types'

/** An array is the rails of one peer. */
export type Rails = AddressLike | readonly AddressLike[]

/** @internal */
export type CheckedRails = (string | AddressParts)[]

/**
 * A pattern's connections speak the protocol, both ways: `false` for either pool is a TypeError. `maxMessageSize`
 * limits each value or message that this end accepts.
 */
export type Shared<Options> = Omit<Options, 'protocol'> & { manager?: ConnectionManager | undefined }

/** @internal */
export enum Pattern {
  Calls = 1,
  Topics = 2,
}

const DEFAULT_MAX_BYTES = 64 << 20

/** @internal */
export interface PatternOptions {
  manager: ManagerState
  /** Those that `listen` or `connect` would take. */
  options: Record<string, unknown>
  settings: ConnectionSettings
  maxBytes: number
}

/**
 * `own` names the options that the caller checks itself.
 * @internal
 */
export function patternOptions(given: unknown, pattern: Pattern, own: string[] = []): PatternOptions {
  const options = optionsOf(given)
  if (options.protocol !== undefined) throw typeError('calls and topics take no `protocol`')
  for (const pool of ['sendBuffers', 'receiveBuffers'])
    if (options[pool] === false) throw typeError(`${pool} must not be false, as calls and topics send both ways`)
  const settings = connectionSettings(options, ['manager', ...own])
  return {
    manager: ConnectionManager.stateOf(options.manager),
    options,
    settings: { ...settings, pattern },
    maxBytes: integer('maxMessageSize', settings.maxMessageSize ?? DEFAULT_MAX_BYTES, MAX_PAYLOAD_BYTES),
  }
}
