/// <reference lib="esnext.disposable" preserve="true" />
/// <reference types="node" preserve="true" />
export { Connection } from './connection'
export { WeftError } from './errors'
export { Listener } from './listener'
export { allocate, ConnectionManager, connect, fabricInfo, listen } from './manager'
export { Mesh } from './mesh'
export type { Region } from './region'
export { describeToken, type Exposure } from './remote'
export type { SendBuffer } from './send-buffer'
export type * from './types'
