import type { X509Certificate } from 'node:crypto'
import type { Address } from '../common/types'
import type { Headers } from './wire'

/** What a method is told of its call. */
export interface CallContext {
  /** Aborts when the caller cancels, its deadline passes, or its connection is lost. */
  signal: AbortSignal
  headers: Readonly<Record<string, string>>
  remoteAddress: Address
  /** The client's `metadata` option. */
  peerMetadata: Buffer
  /** The certificate that the client proved, if the server's `tls` has a `ca`. */
  peerCertificate: X509Certificate | undefined
}

/** What is the same for all of a connection's calls. */
export type Client = Pick<CallContext, 'peerMetadata' | 'peerCertificate'>

type Call = Pick<CallContext, 'signal' | 'remoteAddress'>

/** Making a signal costs more than all the rest of a call, so it is made when it is asked for. */
export class Context implements CallContext {
  declare signal: AbortSignal
  headers: Headers
  remoteAddress: Address
  peerMetadata: Buffer
  peerCertificate: X509Certificate | undefined
  readonly #call: Call

  /** It is each context's own property, so that `{ ...context }` has it. */
  static readonly #signal: PropertyDescriptor & ThisType<Context> = {
    enumerable: true,
    configurable: true,
    get() {
      return this.#call.signal
    },
    set(value: AbortSignal) {
      Object.defineProperty(this, 'signal', { value, writable: true })
    },
  }

  constructor(call: Call, headers: Headers, { peerMetadata, peerCertificate }: Client) {
    this.#call = call
    this.headers = headers
    this.remoteAddress = call.remoteAddress
    this.peerMetadata = peerMetadata
    this.peerCertificate = peerCertificate
    Object.defineProperty(this, 'signal', Context.#signal)
  }
}
