import type { Failure } from '../binding'
import { named, nameOf } from './address'
import type { Address } from './types'

/** A {@link WeftError}'s code. `docs/errors.md` says what each means. */
export type ErrorCode =
  | 'ECONNREFUSED'
  | 'ECONNRESET'
  | 'ETIMEDOUT'
  | 'EADDRINUSE'
  | 'EADDRNOTAVAIL'
  | 'ENOTFOUND'
  | 'EMSGSIZE'
  | 'ENOMEM'
  | 'EMFILE'
  | 'EACCES'
  | 'EHOSTUNREACH'
  | 'ERR_CLOSED'
  | 'ERR_AUTH'
  | 'ERR_REJECTED'
  | 'ERR_PROTOCOL'
  | 'ERR_CAPABILITY'
  | 'ERR_WOULD_DEADLOCK'
  | 'ERR_REMOTE_ACCESS'
  | 'ERR_REMOTE'
  | 'ERR_NO_METHOD'
  | 'ERR_UNAVAILABLE'
  | 'ERR_OVERLOADED'
  | 'ERR_NO_PROVIDER'
  | 'ERR_NO_LIBFABRIC'
  | 'ERR_FABRIC'
  | (string & {})

/**
 * Its message names the host and port. A killed peer is ECONNRESET, and a silent one ETIMEDOUT.
 * Wrong arguments and options give TypeError or RangeError, and an aborted signal its own reason, as in Node.
 */
export class WeftError extends Error {
  readonly code: ErrorCode
  /** The peer's address, or the one that was to be listened on. */
  declare readonly address?: Address

  constructor(
    message?: string,
    options: ErrorOptions & { code?: ErrorCode | undefined; address?: Address | undefined } = {},
  ) {
    super(message, options)
    this.code = options.code ?? 'ERR_FABRIC'
    if (options.address) this.address = options.address
  }

  static {
    Object.defineProperty(WeftError.prototype, 'name', { value: 'WeftError', writable: true, configurable: true })
  }
}

/**
 * The `cause` of an ERR_REMOTE. An error's other fields, its own cause and its stack stay on the server, as they may hold
 * secrets. When a method lets another call's ERR_REMOTE escape, its caller gets the original, however many hops away.
 */
export interface RemoteError extends Error {
  code?: string | number
  /**
   * The thrown error's `details` property. If what was thrown is a value and not an Error, it is that value. Details that are no
   * value, or have more than 1 MiB, are left out, and the ERR_REMOTE's message says why.
   */
  details?: unknown
}

/** @internal */
export function errorAt(address: Address, code: ErrorCode, why: string, options?: ErrorOptions): WeftError {
  return new WeftError(`${nameOf(address)}: ${why}`, { ...options, code, address })
}

/**
 * For an orderly ending, which is seldom thrown. Its stack would show only a poll, and is most of an error's cost.
 * @internal
 */
export function endingAt(address: Address, why: string): WeftError {
  const { stackTraceLimit } = Error
  Reflect.set(Error, 'stackTraceLimit', 0)
  const error = errorAt(address, 'ERR_CLOSED', why)
  Reflect.set(Error, 'stackTraceLimit', stackTraceLimit)
  return error
}

/** @internal */
export function managerClosed(): WeftError {
  return new WeftError('the manager is closed', { code: 'ERR_CLOSED' })
}

/** @internal */
export function typeError(message: string): TypeError {
  return Object.assign(new TypeError(message), { code: 'ERR_INVALID_ARG_VALUE' })
}

/** @internal */
export function rangeError(message: string): RangeError {
  return Object.assign(new RangeError(message), { code: 'ERR_OUT_OF_RANGE' })
}

/** @internal */
export function errorOf({ code, message, address }: Failure): Error {
  if (code === 'ERR_INVALID_ARG_VALUE') return typeError(message)
  if (code === 'ERR_OUT_OF_RANGE') return rangeError(message)
  return new WeftError(message, { code, address: address && named(address) })
}

/**
 * Rejects with a copy of the error whose stack is that of the function that awaits it. V8 finds that function by
 * following the promises, so a call that succeeds pays nothing for it.
 * @internal
 */
export async function throwToCaller({ message, code, address, cause }: WeftError): Promise<never> {
  // It takes two microtasks for the promise that is resolved with this one to be linked to it.
  await undefined
  await undefined
  const error = new WeftError(message, { code, address, ...(cause !== undefined && { cause }) })
  Error.captureStackTrace(error, throwToCaller)
  throw error
}

/**
 * Makes what a user's callback threw an uncaught exception, without unwinding through the caller.
 * @internal
 */
export function throwLater(error: unknown): void {
  process.nextTick(() => {
    throw error
  })
}
